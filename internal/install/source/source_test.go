package source_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/terrace-iac/terrace/internal/install/source"
)

var valid = []struct {
	text, normal string
	kind         source.Kind
	url, ref     string
}{
	{text: `.\a\..\b\`, normal: "./b", kind: source.Local},
	{text: "../", normal: "./..", kind: source.Local},
	{text: "acme/vpc/aws//a/", normal: "acme/vpc/aws//a", kind: source.Registry},
	{text: "Registry.Test:8443/acme/vpc/aws", normal: "registry.test:8443/acme/vpc/aws", kind: source.Registry},
	{text: "tfr:///acme/vpc/aws//a?version=1.0.0", normal: "tfr:///acme/vpc/aws//a?version=1.0.0", kind: source.Registry},
	{"github.com/acme/m/a//b?ref=v1", "git::https://github.com/acme/m.git//a/b?ref=v1", source.Git, "https://github.com/acme/m.git", "v1"},
	{"bitbucket.org/acme/m", "git::https://bitbucket.org/acme/m.git", source.Git, "https://bitbucket.org/acme/m.git", ""},
	{"git@git.test:acme/m.git//a?ref=x/y", "git::ssh://git@git.test/acme/m.git//a?ref=x%2Fy", source.Git, "ssh://git@git.test/acme/m.git", "x/y"},
	{"git::me@git.test:m", "git::ssh://me@git.test/m", source.Git, "ssh://me@git.test/m", ""},
	{"git::file:///srv/m//a?depth=1&ref=1.0%2Bb", "git::file:///srv/m//a?depth=1&ref=1.0%2Bb", source.Git, "file:///srv/m", "1.0+b"},
	{"https://files.test/m//a?z=1&archive=zip&a=//", "https://files.test/m//a?z=1&archive=zip&a=//", source.HTTP, "https://files.test/m?z=1&a=//", ""},
	{"b.s3.eu-west-1.amazonaws.com/m.zip", "s3::https://s3.eu-west-1.amazonaws.com/b/m.zip", source.Bucket, "https://s3.eu-west-1.amazonaws.com/b/m.zip", ""},
	{"s3::https://files.test/b/m//a?archive=zip&version=2", "s3::https://files.test/b/m//a?archive=zip&version=2", source.Bucket, "https://files.test/b/m?version=2", ""},
	{"hg::https://files.test/m", "hg::https://files.test/m", source.Other, "https://files.test/m", ""},
}

var invalid = []string{
	"", "modules/s3cret", "github.com/s3cret", "https://me:s3cret@files.test:port/", "https:///s3cret", "acme/vpc/aws?ref=s3cret",
	"git::https://git.test/m//../s3cret", "acme/vpc/aws//a/../../s3cret", "tfr:///acme/vpc/s3cret", "file://host/s3cret",
	"git::--upload-pack=s3cret", "git::ssh://-oProxyCommand=s3cret/m", "git::ssh://-s3cret@git.test/m", "git::ext::sh -c s3cret", "git::ext://s3cret",
	"git::https://git.test/m?ref=-s3cret", "git::https://git.test/m?ref=a:s3cret", "git::https://git.test/m?ref=s3cret%0A", "git::https://git.test/m?ref=v1~1",
	"git::https://git.test/m?depth=s3cret", "git::https://git.test/m?sshkey=s3cret!", "./s3cret\n", "\x80./a/b/c", "./" + strings.Repeat("s3cret", 5000),
}

func TestParse(t *testing.T) {
	for _, c := range valid {
		s, err := source.Parse(c.text)
		if err != nil || s.String() != c.normal || s.Kind != c.kind || s.URL != c.url || s.Ref != c.ref {
			t.Errorf("%s: got %#v, %v", c.text, s, err)
		}
	}
	for _, text := range invalid {
		if _, err := source.Parse(text); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%.80q: got the error %v", text, err)
		}
	}
}

func TestRedact(t *testing.T) {
	for address, want := range map[string]string{
		"git::https://me:p@ss@git.test/m@1?ref=v1&sshkey=a": "git::https://redacted@git.test/m@1?ref=v1&sshkey=redacted",
		"https://token@files.test/m.zip?bare&Signature=a":   "https://redacted@files.test/m.zip?redacted&Signature=redacted",
		"git::ssh://git@git.test/m":                         "git::ssh://git@git.test/m",
		"ssh://git:password@git.test/m":                     "ssh://redacted@git.test/m",
	} {
		if got := source.Redact(address); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range valid {
		f.Add(c.text)
	}
	for _, text := range invalid {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := source.Parse(text)
		if err != nil || len(text) > 4096 { // escaping could take the normal form past the limit
			return
		}
		if s.Subdir != "" && !filepath.IsLocal(s.Subdir) || strings.HasPrefix(s.URL, "-") || strings.HasPrefix(s.Ref, "-") {
			t.Fatalf("unsafe: %#v", s)
		}
		// Otherwise a module would never count as installed.
		if again, err := source.Parse(s.String()); err != nil || !again.Same(s) {
			t.Fatalf("%q does not read back: %q, %v", s, again, err)
		}
	})
}
