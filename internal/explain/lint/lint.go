// Package lint finds dependencies that are needless, unexplained or costly, and sources that can move.
//
// What it says of order comes from the engine's static graph, so it holds for any variables.
// A rule stays silent when in doubt, and has a fix only where neither the order nor the plan can change.
package lint

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/hashicorp/hcl/v2"
)

// Rule is one kind of finding.
type Rule struct{ Name, Summary string }

// The rules.
var (
	RedundantDependsOn      = Rule{"redundant-depends-on", "References already give the order that this depends_on asks for."}
	UnexplainedDependsOn    = Rule{"unexplained-depends-on", "No comment says why this depends_on is needed."}
	ModuleDependsOn         = Rule{"module-depends-on", "A depends_on on a module call delays the data sources inside it."}
	PassThroughOutput       = Rule{"pass-through-output", "A unit forwards its dependency's output unchanged, so its callers could depend on the origin."}
	UnusedDependencyOutputs = Rule{"unused-dependency-outputs", "Nothing reads this dependency's outputs, so a dependencies block would do."}
	UnpinnedModule          = Rule{"unpinned-module", "A module's source names a branch, or no ref or version."}
	CountAsSwitch           = Rule{"count-as-switch", "count only turns a block on or off, so enabled would do."}
)

// Rules lists every rule.
func Rules() []Rule {
	return []Rule{RedundantDependsOn, UnexplainedDependsOn, ModuleDependsOn, PassThroughOutput, UnusedDependencyOutputs, UnpinnedModule, CountAsSwitch}
}

// Finding is one place that breaks a rule.
type Finding struct {
	Rule    Rule
	At      hcl.Range
	Message string

	fix []cut // in At's file
}

// Fixable reports whether Fix puts the finding right.
func (f Finding) Fixable() bool { return len(f.fix) > 0 }

// Sorted puts findings in source order, and drops those that repeat because code is used twice.
func Sorted(findings []Finding) []Finding {
	compare := func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.At.Filename, b.At.Filename), a.At.Start.Byte-b.At.Start.Byte, cmp.Compare(a.Rule.Name, b.Rule.Name))
	}
	slices.SortStableFunc(findings, compare)
	return slices.CompactFunc(findings, func(a, b Finding) bool { return compare(a, b) == 0 })
}

// Renamed moves findings from copies of files to their originals, and drops those in files that have none.
func Renamed(findings []Finding, originals map[string]string) []Finding {
	for i := range findings {
		findings[i].At.Filename = originals[findings[i].At.Filename]
	}
	return slices.DeleteFunc(findings, func(f Finding) bool { return f.At.Filename == "" })
}

// linter gathers findings.
type linter struct {
	files    map[string]*hcl.File
	comments map[string]comments
	findings []Finding
}

func newLinter(files map[string]*hcl.File) *linter {
	return &linter{files: files, comments: map[string]comments{}}
}

// report adds a finding, unless a comment silences it.
func (l *linter) report(rule Rule, at hcl.Range, fix []cut, format string, args ...any) {
	if !l.silenced(rule, at) {
		l.findings = append(l.findings, Finding{rule, at, fmt.Sprintf(format, args...), fix})
	}
}
