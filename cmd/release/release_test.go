package main

import (
	"archive/zip"
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/terrace-iac/terrace/internal/testing/lab"
)

// TestPackagesRunTheExample releases for this machine alone, and uses the results outside the checkout.
func TestPackagesRunTheExample(t *testing.T) {
	lab.NeedProgram(t, "dpkg-deb")
	commit, err := output(".", nil, "git", "rev-parse", "HEAD")
	if err != nil {
		t.Skipf("a release needs a git checkout: %v", err)
	}
	dist := t.TempDir()
	if err := release(dist, []string{"linux/" + runtime.GOARCH}); err != nil {
		t.Fatal(err)
	}
	said, err := output(dist, []string{"HOME=" + t.TempDir(), "TF_CLI_CONFIG_FILE="}, "bash", "-euc", `
		sha256sum -c terrace_*_SHA256SUMS
		mkdir tar && tar -xzf terrace_*.tar.gz -C tar
		dpkg-deb -x terrace_*.deb deb
		cmp tar/terrace deb/usr/bin/terrace
		test -x tar/terrace
		grep -m1 'Mozilla Public License' tar/THIRD-PARTY-NOTICES.txt
		PATH=$PWD/deb/usr/bin:$PATH
		terrace version
		. deb/usr/share/bash-completion/completions/terrace
		COMP_LINE='terrace dest' COMP_POINT=12 _terrace || true
		echo "completes to $COMPREPLY"
		cd tar/examples/priorities && terrace init && terrace apply -auto-approve`)
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{".deb: OK", ".tar.gz: OK", "commit " + strings.TrimSpace(string(commit)), "completes to destroy", `"fallback" = 102`} {
		if !strings.Contains(string(said), want) {
			t.Errorf("no %q in:\n%s", want, said)
		}
	}
	binary, err := os.ReadFile(filepath.Join(dist, "tar", "terrace"))
	if err != nil {
		t.Fatal(err)
	}
	has := func(method string) bool { return bytes.Contains(binary, []byte("service/s3.(*Client)."+method)) }
	if !has("PutObject") || has("PutBucketWebsite") {
		t.Error("the linker kept unused methods; `go build -ldflags=-dumpdep` shows the first ReflectMethod that is reached")
	}
}

func TestArchivesAreReproducible(t *testing.T) {
	files := map[string][]byte{"terrace.exe": []byte("program"), "docs/a.md": nil, "docs/b.md": nil, "README.md": nil}
	at := time.Date(2026, 1, 2, 3, 4, 6, 0, time.UTC)
	for _, pack := range []func(map[string][]byte, time.Time) ([]byte, error){tarOf, zipOf} {
		first, err := pack(files, at)
		if second, _ := pack(files, at); err != nil || !bytes.Equal(first, second) {
			t.Fatalf("two archives of the same files differ (%v)", err)
		}
	}
	packed, _ := zipOf(files, at)
	archive, err := zip.NewReader(bytes.NewReader(packed), int64(len(packed)))
	if err != nil {
		t.Fatal(err)
	}
	if last := archive.File[len(archive.File)-1]; last.Name != "terrace.exe" || last.Mode() != 0o755 || !last.Modified.Equal(at) {
		t.Errorf("the last entry is %s, %s, %s", last.Name, last.Mode(), last.Modified)
	}
}
