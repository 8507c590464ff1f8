//go:build unix

package cli

// enableEscapes reports whether a terminal acts on escape sequences.
func enableEscapes(int) bool { return true }
