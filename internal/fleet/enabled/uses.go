package enabled

import (
	"bytes"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/edit"
)

// findUses mends the file's references to each candidate, or gives the reason to leave it alone.
func (f *file) findUses(candidates map[string]*candidate) {
	if f.body != nil {
		_ = hclsyntax.Walk(f.body, &walker{file: f, candidates: candidates})
		return
	}
	for address, c := range candidates {
		if f.mayName(address) {
			at := bytes.Index(f.Text, []byte(c.block.Labels[0]))
			c.leave("a JSON, override, test, linked or unit's file may name it", hcl.Range{Filename: f.name, Start: hcl.Pos{Line: 1 + bytes.Count(f.Text[:at], []byte("\n"))}})
		}
	}
}

// mayName judges by the text alone. A block's header spells its address in parts, which in a unit's
// file must stand together, since its paths and inputs are full of the same words.
func (f *file) mayName(address string) bool {
	parts := strings.Split(address, ".")
	if f.laid {
		for i, part := range parts {
			parts[i] = regexp.QuoteMeta(part)
		}
		return regexp.MustCompile(strings.Join(parts, `[\s.":{\\]+`) + `\b`).Match(f.Text)
	}
	return !slices.ContainsFunc(parts, func(part string) bool { return !bytes.Contains(f.Text, []byte(part)) })
}

// namedBelow adds the blocks of other modules that this file's moved and import blocks reach into.
func (f *file) namedBelow(into map[string]hcl.Range) {
	for _, b := range f.blocks() {
		for _, name := range []string{"from", "to"} {
			attr := b.Body.Attributes[name]
			if attr == nil || b.Type != "moved" && b.Type != "import" {
				continue
			}
			traversal := withoutCalculatedKeys(attr.Expr)
			if len(traversal) == 0 {
				continue
			}
			if target, err := addr.TargetOf(traversal); err == nil && len(target.Steps) > 0 {
				into[target.Resource.String()] = attr.SrcRange
				for _, step := range target.Steps[1:] {
					into["module."+step.Call] = attr.SrcRange
				}
			}
		}
	}
}

// withoutCalculatedKeys is the steps of an address as an import block may write it.
func withoutCalculatedKeys(expr hcl.Expression) hcl.Traversal {
	switch e := expr.(type) {
	case *hclsyntax.RelativeTraversalExpr:
		return slices.Concat(withoutCalculatedKeys(e.Source), e.Traversal)
	case *hclsyntax.IndexExpr:
		return withoutCalculatedKeys(e.Collection)
	}
	steps, _ := hcl.AbsTraversalForExpr(expr)
	return steps
}

// walker visits references, and knows what each is inside of.
type walker struct {
	file       *file
	candidates map[string]*candidate
	above      []hclsyntax.Node
}

func (w *walker) Enter(node hclsyntax.Node) hcl.Diagnostics {
	if ref, ok := node.(*hclsyntax.ScopeTraversalExpr); ok && !w.isLoopVariable(ref.Traversal.RootName()) {
		address := ref.Traversal.RootName()
		for i, step := range ref.Traversal[1:min(len(ref.Traversal), 4)] {
			attr, ok := step.(hcl.TraverseAttr)
			if !ok {
				break
			}
			address += "." + attr.Name
			if c := w.candidates[strings.TrimPrefix(address, "resource.")]; c != nil {
				w.use(c, ref, ref.Traversal[i+2:])
			}
		}
	}
	w.above = append(w.above, node)
	return nil
}

func (w *walker) Exit(hclsyntax.Node) hcl.Diagnostics {
	w.above = w.above[:len(w.above)-1]
	return nil
}

// use judges one reference. rest is what follows the block's address.
func (w *walker) use(c *candidate, ref *hclsyntax.ScopeTraversalExpr, rest hcl.Traversal) {
	var index hcl.TraverseIndex
	if len(rest) > 0 {
		index, _ = rest[0].(hcl.TraverseIndex)
	}
	first := index.Key != cty.NilVal && index.Key.RawEquals(cty.Zero)
	listed := w.inside("depends_on", "replace_triggered_by")
	switch {
	case w.inside("moved", "removed"):
		c.leave("a moved or removed block names it", ref.SrcRange)
	case first && len(rest) == 1 && w.inside("try", "can"):
		c.leave("try or can tests whether it exists", ref.SrcRange)
	case first:
		c.mends[w.file] = append(c.mends[w.file], edit.Edit{Start: index.SrcRange.Start.Byte, End: index.SrcRange.End.Byte})
	case len(rest) == 0 && (listed && w.isListItem() || w.isOnlyOne(ref)):
	default:
		c.leave("it is used as a list", ref.SrcRange)
	}
}

// inside reports whether a top-level block, an argument or a function of such a name holds the node.
func (w *walker) inside(names ...string) bool {
	return slices.ContainsFunc(w.above, func(node hclsyntax.Node) bool {
		switch n := node.(type) {
		case *hclsyntax.Block:
			return slices.Contains(names, n.Type) && slices.Contains(w.file.body.Blocks, n)
		case *hclsyntax.Attribute:
			return slices.Contains(names, n.Name)
		case *hclsyntax.FunctionCallExpr:
			return slices.Contains(names, strings.TrimPrefix(n.Name, "core::"))
		}
		return false
	})
}

func (w *walker) isLoopVariable(name string) bool {
	return slices.ContainsFunc(w.above, func(node hclsyntax.Node) bool {
		scope, _ := node.(hclsyntax.ChildScope)
		_, found := scope.LocalNames[name]
		return found
	})
}

func (w *walker) isListItem() bool {
	_, inList := w.above[len(w.above)-1].(*hclsyntax.TupleConsExpr)
	_, direct := w.above[len(w.above)-2].(*hclsyntax.Attribute)
	return inList && direct
}

// isOnlyOne knows one(BLOCK[*].NAME), which needs no change: a splat makes a list of one object, and of null.
func (w *walker) isOnlyOne(ref hclsyntax.Expression) bool {
	splat, _ := w.above[len(w.above)-1].(*hclsyntax.SplatExpr)
	call, _ := w.above[len(w.above)-2].(*hclsyntax.FunctionCallExpr)
	return splat != nil && splat.Source == ref && call != nil && call.Name == "one"
}
