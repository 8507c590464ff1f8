//go:build unix

package cliconfig_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/install/cliconfig"
	"github.com/terrace-iac/terrace/internal/testing/registry"
)

func load(t *testing.T, home string, env environ.Env) *cliconfig.Config {
	t.Helper()
	c, diags := cliconfig.Load("/run", env.With(map[string]string{"HOME": home, "XDG_CONFIG_HOME": home + "/xdg"}))
	if diags != nil {
		t.Fatal(diags)
	}
	return c
}

func TestWhichFileIsRead(t *testing.T) {
	home := t.TempDir()
	order := []string{"named", "legacy", ".tofurc", ".terraformrc", "xdg/opentofu/tofurc", ".terraform.d/a.tfrc", "xdg/opentofu/a.tfrc"}
	for _, name := range order {
		registry.Files{name: fmt.Sprintf("\uFEFFplugin_cache_dir = \"$HOME/%s\"\r\ndisable_checkpoint = true\r\n", name)}.Write(t, home)
	}
	env := environ.Env{"TF_CLI_CONFIG_FILE": home + "/named", "TERRAFORM_CONFIG": home + "/legacy"}
	if got := load(t, home, env.With(map[string]string{"TF_PLUGIN_CACHE_DIR": "cache"})).PluginCacheDir; got != "/run/cache" {
		t.Errorf("got %s", got)
	}
	for i, name := range order {
		if got := load(t, home, env).PluginCacheDir; got != filepath.Join(home, name) {
			t.Errorf("got %s, want %s", got, name)
		}
		delete(env, []string{"TF_CLI_CONFIG_FILE", "TERRAFORM_CONFIG"}[min(i, 1)])
		if err := os.RemoveAll(filepath.Join(home, strings.TrimSuffix(name, "/a.tfrc"))); err != nil {
			t.Fatal(err)
		}
	}
}

func TestMethodsInBothSyntaxes(t *testing.T) {
	for _, text := range []string{
		`provider_installation {
			dev_overrides { "acme/draft" = "bin" }
			filesystem_mirror { path = "mirror", include = ["acme/*"], exclude = ["*/*/new"] }
			direct { exclude = ["registry.opentofu.org/acme/old"] }
		}`,
		`{"provider_installation": {
			"dev_overrides": {"acme/draft": "bin"},
			"filesystem_mirror": [{"path": "mirror", "include": ["acme/*"], "exclude": ["*/*/new"]}],
			"direct": {"exclude": ["registry.opentofu.org/acme/old"]}
		}}`,
	} {
		home := t.TempDir()
		registry.Files{".tofurc": text}.Write(t, home)
		c := load(t, home, nil)
		got := fmt.Sprint(c.DevOverrides)
		for _, name := range []string{"old", "new", "any"} {
			got += " " + name + ":"
			for _, m := range c.Methods(addr.Provider{Host: addr.TerraformHost, Namespace: "acme", Type: name}) {
				got += " " + string(m.Kind) + m.Location
			}
		}
		if got != "map[registry.terraform.io/acme/draft:/run/bin] old: filesystem_mirror/run/mirror new: direct any: filesystem_mirror/run/mirror direct" {
			t.Errorf("got %s", got)
		}
	}
}

func TestTokens(t *testing.T) {
	home := t.TempDir()
	registry.Files{
		".terraformrc": `credentials "My-Host.test" { token = "hidden" }
			credentials "block.test:8443" { token = "block" }
			credentials_helper "vault" { args = ["--from"] }`,
		".terraform.d/credentials.tfrc.json":                    `{"credentials": {"login.test": {"token": "login"}, "b.test": {"token": "b"}}}`,
		".terraform.d/plugins/terraform-credentials-vault_v1.0": "#!/bin/sh\necho \"{\\\"token\\\": \\\"$* $WHO\\\"}\"\n",
	}.Write(t, home)
	c := load(t, home, environ.Env{"TF_TOKEN_my__host_TEST": "variable\n", "TF_TOKEN_xn____caf__dma_test": "punycode", "WHO": "me"})
	for host, want := range map[string]string{
		"my-host.test": "variable", "café.test": "punycode", "block.test:8443": "block", "login.test": "login", "block.test": "--from get block.test me",
	} {
		if got, err := c.Token(t.Context(), host); err != nil || got != want {
			t.Errorf("%s: got %q, %v", host, got, err)
		}
	}
}

func TestMistakesAreNamedWithoutSecrets(t *testing.T) {
	for text, want := range map[string]string{
		"\ncredentials \"a.test\" { token = s3cret }":                                  "line 2, the syntax",
		`{"credentials": {"a.test": {"token": s3cret}}}`:                               "syntax",
		`credentials "a.test" { token = ["s3cret"] }`:                                  "token must be a string",
		`plugin_cache_dir = 99999999999999999999`:                                      "syntax",
		`provider_installation { mirror {} }`:                                          `"mirror" is not an installation method`,
		`provider_installation { filesystem_mirror {} }`:                               "needs a path",
		`provider_installation { direct { include = ["a*"] } }`:                        "not a pattern",
		`provider_installation { network_mirror { url = "http://me:s3cret@a.test" } }`: "https://",
		"\xff\xfea\x00": "UTF-16",
	} {
		home := t.TempDir()
		registry.Files{".tofurc": text}.Write(t, home)
		_, diags := cliconfig.Load(home, environ.Env{"HOME": home})
		if got := diags.Error(); !diags.HasErrors() || !strings.Contains(got, want) || strings.Contains(got, "s3cret") {
			t.Errorf("%s: got %s", text, got)
		}
	}
}

func TestFilesPastTheLimits(t *testing.T) {
	dir := t.TempDir()
	registry.Files{"deep": "a = " + strings.Repeat("[", 1001), "large": ""}.Write(t, dir)
	if err := os.Truncate(filepath.Join(dir, "large"), 64<<20+1); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"deep": "limit of 1000", "large": "limit of 64 MiB"} {
		if _, diags := cliconfig.Load(dir, environ.Env{"TF_CLI_CONFIG_FILE": name}); !strings.Contains(diags.Error(), want) {
			t.Errorf("%s: got %v", name, diags)
		}
	}
}
