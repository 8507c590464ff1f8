package cli

// unbuilt gives, for each command of the peers that terrace lacks, what to do without it.
func unbuilt() map[string]string {
	const tokens = "terrace reads a registry's token from TF_TOKEN_host or from the credentials file. Edit either, or run this command with Terraform or OpenTofu."
	const peer = "Run it with Terraform."
	return map[string]string{
		"login": tokens, "logout": tokens,
		"env":     "Use terrace workspace.",
		"modules": "The installed modules are listed in .terraform/modules/modules.json.",
		"query":   peer, "stacks": peer,
		"state migrate": "Use terrace init -migrate-state.",
	}
}
