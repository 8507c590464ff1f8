package lint

import (
	"path/filepath"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/syntax"
)

// Unit is a Terragrunt unit to check.
type Unit struct {
	// Files are its own file and those that it includes or reads.
	Files []string
	// Blocks has a range inside each of its dependency blocks.
	Blocks []hcl.Range
	// Inputs has the range of the value of each input that is set from outputs.
	Inputs map[string]hcl.Range
	Module *config.Module // nil if it was not loaded

	Source   string
	SourceAt hcl.Range
}

// Units lints the files of units, but not their modules.
func Units(units []Unit, files map[string]*hcl.File) []Finding {
	l, readers := newLinter(files), map[string][]Unit{}
	for _, u := range units {
		for _, name := range u.Files {
			readers[name] = append(readers[name], u)
		}
	}
	mentions, checked := map[string][]string{}, map[hcl.Range]bool{}
	for name := range readers {
		mentions[name] = l.dependenciesIn(name)
	}
	for _, u := range units {
		l.checkSource(u.Source, "", u.SourceAt, func() (bool, bool) { return false, false })
		l.checkPassThrough(u)
		for _, at := range u.Blocks {
			// Units that are not being checked may use a file that lies outside the working directory.
			if !checked[at] && filepath.IsLocal(at.Filename) {
				checked[at] = true
				l.checkUnused(at, readers[at.Filename], mentions)
			}
		}
	}
	return Sorted(l.findings)
}

// anyDependency stands for a reference that does not say which dependency it reads.
const anyDependency = "*"

// dependenciesIn lists the labels of the dependency blocks that a file refers to, in any branch.
func (l *linter) dependenciesIn(name string) (labels []string) {
	body := l.body(name)
	if body == nil {
		if l.files[name] != nil {
			return []string{anyDependency}
		}
		return nil
	}
	_ = hclsyntax.VisitAll(body, func(n hclsyntax.Node) hcl.Diagnostics {
		var steps []string
		switch e := n.(type) {
		case *hclsyntax.ScopeTraversalExpr:
			steps = syntax.Names(e.Traversal)
		case *hclsyntax.RelativeTraversalExpr:
			steps = syntax.Names(e.Traversal)
		}
		if i := slices.Index(steps, "dependency"); i >= 0 {
			labels = append(labels, append(steps, anyDependency)[i+1])
		}
		return nil
	})
	return labels
}

func (l *linter) checkUnused(at hcl.Range, readers []Unit, mentions map[string][]string) {
	block := l.blockAt(at)
	// A dependencies block has no switch.
	if block == nil || block.Type != "dependency" || block.Body.Attributes["enabled"] != nil {
		return
	}
	for _, u := range readers {
		for _, name := range u.Files {
			if slices.Contains(mentions[name], block.Labels[0]) || slices.Contains(mentions[name], anyDependency) {
				return
			}
		}
	}
	l.report(UnusedDependencyOutputs, block.DefRange(), nil,
		"Nothing reads the outputs of dependency %q. If only the order matters, put its path in a dependencies block.", block.Labels[0])
}

func (l *linter) checkPassThrough(u Unit) {
	if u.Module == nil {
		return
	}
	forwarded := map[string][]string{}
	for name, output := range u.Module.Outputs {
		if variable := variableBehind(u.Module, output.Expr); variable != "" && len(output.DependsOn) == 0 {
			forwarded[variable] = append(forwarded[variable], name)
		}
	}
	for variable, outputs := range forwarded {
		at, ok := u.Inputs[variable]
		if !ok || l.body(at.Filename) == nil {
			continue
		}
		expr, _ := hclsyntax.ParseExpression([]byte(l.text(at)), "", hcl.InitialPos)
		if steps := wholeReference(expr); len(steps) == 4 && steps[0] == "dependency" && steps[2] == "outputs" {
			slices.Sort(outputs)
			l.report(PassThroughOutput, at, nil, "The output %s of dependency %q leaves this unit unchanged, as %s. Units that read it here could depend on its origin instead, and not wait for this one.",
				steps[3], steps[1], list(outputs))
		}
	}
}

// wholeReference lists the steps of an expression that is only a run of names.
func wholeReference(expr hcl.Expression) []string {
	if ref, ok := syntax.Bare(expr).(*hclsyntax.ScopeTraversalExpr); ok && len(syntax.Names(ref.Traversal)) == len(ref.Traversal) {
		return syntax.Names(ref.Traversal)
	}
	return nil
}

// variableBehind is the variable whose value an expression is, directly or through locals; or "".
func variableBehind(m *config.Module, expr hcl.Expression) string {
	for range len(m.Locals) + 1 { // locals may be on a cycle
		switch steps := wholeReference(expr); {
		case len(steps) == 2 && steps[0] == "var":
			return steps[1]
		case len(steps) == 2 && steps[0] == "local" && m.Locals[steps[1]] != nil:
			expr = m.Locals[steps[1]].Expr
		default:
			return ""
		}
	}
	return ""
}
