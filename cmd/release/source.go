package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/terrace-iac/terrace/internal/testing/program"
)

// source is the checkout being released.
type source struct {
	root, scratch string
	version       string
	time          time.Time         // of the commit, and so of every file
	common        map[string][]byte // what all archives hold, by name
}

// openSource builds terrace for this machine, to ask it for its version and its completions.
func openSource(scratch string) (*source, error) {
	root, err := program.Root()
	if err != nil {
		return nil, err
	}
	s := &source{root: root, scratch: scratch, common: map[string][]byte{}}
	host, err := s.compile(runtime.GOOS, runtime.GOARCH)
	if err != nil {
		return nil, err
	}
	for _, shell := range []string{"bash", "zsh", "fish"} {
		if s.common["completions/terrace."+shell], err = output(scratch, nil, host, "completion", shell); err != nil {
			return nil, err
		}
	}
	if err := s.readVersion(host); err != nil {
		return nil, err
	}
	pages, err := output(root, nil, "git", "ls-files", "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE*", "docs", "examples")
	if err != nil {
		return nil, err
	}
	for name := range strings.FieldsSeq(string(pages)) {
		if s.common[name], err = os.ReadFile(filepath.Join(root, name)); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *source) readVersion(host string) error {
	var said struct {
		Version string `json:"terrace_version"`
	}
	text, err := output(s.scratch, nil, host, "version", "-json")
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, &said); err != nil {
		return err
	}
	if text, err = output(s.root, nil, "git", "log", "-1", "--no-show-signature", "--format=%cI"); err != nil {
		return err
	}
	committed, err := time.Parse(time.RFC3339, strings.TrimSpace(string(text)))
	s.version, s.time = said.Version, committed.UTC()
	return err
}

// goEnv overrides the caller's settings that would change the binary.
func goEnv(system, arch string) []string {
	return []string{"GOOS=" + system, "GOARCH=" + arch, "CGO_ENABLED=0", "GOAMD64=v1", "GOARM64=v8.0", "GOFLAGS=-mod=readonly", "GOWORK=off"}
}

func (s *source) compile(system, arch string) (string, error) {
	path := filepath.Join(s.scratch, system+"_"+arch, "terrace")
	if system == "windows" {
		path += ".exe"
	}
	_, err := output(s.root, goEnv(system, arch), "go", "build", program.Tags, "-trimpath", "-buildvcs=true", "-ldflags=-s", "-o", path, "./cmd/terrace")
	return path, err
}

// contents returns the files of one target's archive.
func (s *source) contents(system, arch string) (map[string][]byte, error) {
	path, err := s.compile(system, arch)
	if err != nil {
		return nil, err
	}
	files := maps.Clone(s.common)
	if files[filepath.Base(path)], err = os.ReadFile(path); err != nil {
		return nil, err
	}
	files["THIRD-PARTY-NOTICES.txt"], err = s.notices(system, arch)
	return files, err
}

var legalFile = regexp.MustCompile(`(?i)^(licen[cs]e|copying|notice)`)

// notices gathers the licences of the modules that are linked in, most of which ask for that.
func (s *source) notices(system, arch string) ([]byte, error) {
	const format = `{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}`
	listed, err := output(s.root, goEnv(system, arch), "go", "list", "-deps", "-f", format, "./cmd/terrace")
	if err != nil {
		return nil, err
	}
	text := []byte("terrace is built with these Go modules. The go command fetches the source of each by its name.\n")
	for _, line := range slices.Compact(slices.Sorted(strings.Lines(string(listed)))) {
		module, dir, _ := strings.Cut(strings.TrimSpace(line), " ")
		entries, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		text = fmt.Appendf(text, "\n==== %s\n", module)
		for _, entry := range entries {
			if !entry.IsDir() && legalFile.MatchString(entry.Name()) {
				content, err := os.ReadFile(filepath.Join(dir, entry.Name()))
				if err != nil {
					return nil, err
				}
				text = fmt.Appendf(text, "\n%s", content)
			}
		}
	}
	return text, nil
}
