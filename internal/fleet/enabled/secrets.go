package enabled

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/syntax"
)

// secrets says which of a module's named values come from its sensitive variables.
type secrets struct {
	known  map[string]bool // by var.NAME or local.NAME
	locals map[string]hcl.Expression
}

func findSecrets(files []*file) secrets {
	s := secrets{map[string]bool{}, map[string]hcl.Expression{}}
	for _, f := range files {
		for _, b := range f.blocks() {
			for name, attr := range b.Body.Attributes {
				if b.Type == "locals" {
					s.locals["local."+name] = attr.Expr
				} else if b.Type == "variable" && name == "sensitive" {
					value, _ := attr.Expr.Value(nil)
					s.known["var."+strings.Join(b.Labels, ".")] = value.RawEquals(cty.True)
				}
			}
		}
	}
	return s
}

// reach reports whether an expression refers to any of them.
func (s secrets) reach(expr hcl.Expression) bool {
	return slices.ContainsFunc(expr.Variables(), func(ref hcl.Traversal) bool {
		steps := syntax.Names(ref)
		name := strings.Join(steps[:min(len(steps), 2)], ".")
		if _, seen := s.known[name]; !seen && s.locals[name] != nil {
			s.known[name] = false // locals may be on a cycle
			s.known[name] = s.reach(s.locals[name])
		}
		return s.known[name]
	})
}
