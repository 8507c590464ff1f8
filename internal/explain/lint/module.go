package lint

import (
	"regexp"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/explain"
	"github.com/terrace-iac/terrace/internal/install/source"
	"github.com/terrace-iac/terrace/internal/syntax"
)

// Root is a root module to check.
type Root struct {
	Tree    *config.Tree
	Outline *explain.Graph // from Engine.Outline
	Files   map[string]*hcl.File
	// IsBranch says whether a call's ref was a branch when it was installed, if that is known.
	IsBranch func(call addr.Module) (branch, known bool)
}

// Check lints the root module and the local modules that it calls. Fetched code is not the user's to change.
func (r Root) Check() []Finding {
	l, own, seen := newLinter(r.Files), map[addr.Module]bool{}, map[*config.Module]bool{}
	for tree := range r.Tree.All() {
		if tree.Parent != nil && !own[tree.Parent.Path] {
			continue
		}
		if own[tree.Path] = tree.Parent == nil || config.IsLocalSource(tree.Source); !own[tree.Path] {
			l.checkSource(tree.Source, tree.Version, tree.Call.Source.Range(), func() (bool, bool) { return r.IsBranch(tree.Path) })
			continue
		}
		if seen[tree.Module] {
			continue
		}
		seen[tree.Module] = true
		for _, resource := range tree.Module.Resources {
			l.checkCount(resource.Count)
		}
		for _, call := range tree.Module.Calls {
			l.checkCount(call.Count)
		}
	}
	l.checkDependsOn(r.Outline, own)
	return Sorted(l.findings)
}

func (l *linter) checkSource(text, version string, at hcl.Range, isBranch func() (branch, known bool)) {
	switch s, _ := source.Parse(text); {
	case s.Kind == source.Registry && version == "" && s.Version == "":
		l.report(UnpinnedModule, at, nil, "This registry module has no version, so each fresh init takes the newest. Name a version.")
	case s.Kind != source.Git:
	case s.Ref == "":
		l.report(UnpinnedModule, at, nil, "This source has no ref, so it follows the default branch. Name a tag or a commit with ?ref=.")
	default:
		if branch, known := isBranch(); !looksLike(`^[0-9a-f]{7,64}$`, s.Ref) && (branch || !known && !looksLike(`\d\.\d|(^|[-/_])v\d|^refs/tags/`, s.Ref)) {
			l.report(UnpinnedModule, at, nil, "The ref %q is a branch, so the code can change with no change here. Name a tag or a commit.", s.Ref)
		}
	}
}

func looksLike(pattern, ref string) bool { return regexp.MustCompile(pattern).MatchString(ref) }

// checkCount has no fix: enabled drops the [0] from the address, which is a change to the plan.
func (l *linter) checkCount(count hcl.Expression) {
	if condition, _ := syntax.Switch(count); condition == nil {
		return
	}
	if block := l.blockAt(count.Range()); block != nil && syntax.Use(block, "count") == nil {
		l.report(CountAsSwitch, count.Range(), nil,
			"count only turns this block on or off. With lifecycle { enabled = ... } its references need no [0]. OpenTofu has that too; Terraform does not.")
	}
}
