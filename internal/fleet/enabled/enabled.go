// Package enabled rewrites count = CONDITION ? 1 : 0 as lifecycle { enabled = CONDITION }.
//
// The move from [0] to no key is implied, so the plan afterwards has only moves. A block is
// rewritten only if every use of it in its module is known to mean the same afterwards.
package enabled

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/edit"
	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/syntax"
)

// Block says what became of one block, or with an Error, of a module.
type Block struct {
	Module    string `json:"module"`
	Address   string `json:"address"`
	File      string `json:"file"`
	Line      int    `json:"line"`
	Rewritten bool   `json:"rewritten"`
	Reason    string `json:"reason,omitempty"` // why it is left alone
	Error     string `json:"error,omitempty"`
}

// candidate is a block whose count is a switch.
type candidate struct {
	Block
	file  *file
	block *hclsyntax.Block
	mends map[*file][]edit.Edit // to the references to it
}

func (c *candidate) leave(reason string, at hcl.Range) {
	if c.Reason == "" {
		c.Reason = fmt.Sprintf("%s (%s:%d)", reason, at.Filename, at.Start.Line)
	}
}

type file struct {
	edit.File
	name string
	body *hclsyntax.Body // nil unless it is a plain file of the module in native syntax
	laid bool            // it is a unit's
}

// Refactor rewrites the modules in dirs, which are relative to top and use forward slashes.
// It also reads the modules in callers, and by module, the files that units lay over it or generate
// code from. Without write it only says what it would do.
func Refactor(top string, dirs, callers []string, laid map[string][]string, write bool) []Block {
	blocks := []Block{}
	all := slices.Concat(dirs, callers)
	modules, failures := make([][]*file, len(all)), make([]error, len(all))
	named := map[string]hcl.Range{}
	for i, dir := range all {
		modules[i], failures[i] = read(top, dir, laid[dir])
		for _, f := range modules[i] {
			f.namedBelow(named)
		}
	}
	for i, dir := range dirs {
		var found []Block
		if failures[i] == nil {
			found, failures[i] = refactor(dir, modules[i], named, write)
		}
		if failures[i] != nil {
			found = []Block{{Module: dir, Error: failures[i].Error()}}
		}
		blocks = append(blocks, found...)
	}
	return blocks
}

// read returns every file that can refer to the module's blocks, its tests included.
func read(top, dir string, laid []string) ([]*file, error) {
	var all []*file
	for _, name := range laid {
		text, err := edit.Read(environ.Resolve(top, name))
		if err != nil {
			return nil, err
		}
		all = append(all, &file{File: text, name: name, laid: true})
	}
	for _, sub := range []string{".", "tests"} {
		entries, err := os.ReadDir(filepath.Join(top, dir, sub))
		if err != nil && sub == "." {
			return nil, err
		}
		for _, entry := range entries {
			name := strings.TrimSuffix(entry.Name(), ".json")
			isTest := strings.HasSuffix(name, ".tftest.hcl") || strings.HasSuffix(name, ".tofutest.hcl") || strings.HasSuffix(name, ".tftest")
			if entry.IsDir() || !isTest && (sub != "." || !config.IsModuleFile(entry.Name())) {
				continue
			}
			f := &file{name: filepath.ToSlash(filepath.Join(dir, sub, entry.Name()))}
			if f.File, err = edit.Read(filepath.Join(top, f.name)); err != nil {
				return nil, err
			}
			parsed, diags := config.ParseFile(f.Text, f.name)
			if diags.HasErrors() {
				return nil, diags
			}
			// A linked file belongs to other modules too, and an override is merged into its block.
			if !isTest && entry.Type().IsRegular() && !strings.HasSuffix(strings.TrimSuffix(name, filepath.Ext(name)), "override") {
				f.body, _ = parsed.Body.(*hclsyntax.Body)
			}
			all = append(all, f)
		}
	}
	return all, nil
}

func refactor(dir string, files []*file, named map[string]hcl.Range, write bool) ([]Block, error) {
	candidates := map[string]*candidate{}
	for _, f := range files {
		f.findCandidates(dir, candidates)
	}
	for _, f := range files {
		f.findUses(candidates)
	}
	var blocks []Block
	mends, secrets := map[*file][]edit.Edit{}, findSecrets(files)
	addresses := slices.Sorted(maps.Keys(candidates))
	for _, address := range addresses {
		c := candidates[address]
		if count := c.block.Body.Attributes["count"]; secrets.reach(count.Expr) {
			c.leave("its condition is sensitive, which OpenTofu refuses in enabled", count.SrcRange)
		}
		if at, ok := named[address]; ok {
			c.leave("a caller's moved or import block may name it", at)
		}
		if c.Rewritten = c.Reason == ""; c.Rewritten {
			for f, edits := range c.mends {
				mends[f] = append(mends[f], edits...)
			}
		}
		blocks = append(blocks, c.Block)
	}
	for _, address := range addresses {
		if c := candidates[address]; c.Rewritten {
			mends[c.file] = c.convert(mends[c.file])
		}
	}
	// The files of a module change together, so none is written until all are known to be good.
	for f, edits := range mends {
		if _, err := f.Apply(edits); err != nil {
			return nil, err
		}
	}
	var failures []error
	for f, edits := range mends {
		if write {
			failures = append(failures, f.Write(edits))
		}
	}
	return blocks, errors.Join(failures...)
}

func (f *file) blocks() hclsyntax.Blocks {
	if f.body == nil {
		return nil
	}
	return f.body.Blocks
}

func (f *file) findCandidates(dir string, into map[string]*candidate) {
	for _, b := range f.blocks() {
		count := b.Body.Attributes["count"]
		if count == nil || !slices.Contains([]string{"resource", "data", "ephemeral", "module"}, b.Type) {
			continue
		}
		condition, _ := syntax.Switch(count.Expr)
		if condition == nil {
			continue
		}
		address := strings.TrimPrefix(b.Type+"."+strings.Join(b.Labels, "."), "resource.")
		c := &candidate{Block: Block{Module: dir, Address: address, File: f.name, Line: count.SrcRange.Start.Line}, file: f, block: b, mends: map[*file][]edit.Edit{}}
		around := slices.Concat(f.Text[count.SrcRange.Start.Byte:condition.Range().Start.Byte], f.Text[condition.Range().End.Byte:count.SrcRange.End.Byte])
		if bytes.ContainsAny(around, "#/") {
			c.leave("its count holds a comment", count.SrcRange)
		}
		if at := syntax.Use(b.Body, "count"); at != nil {
			c.leave("it uses count.index", *at)
		}
		into[address] = c
	}
}
