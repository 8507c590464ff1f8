package funcs

import (
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/schema"
)

// interpolation is a part of a template. It turns a number into text itself, which HCL does slowly.
// The parentheses keep the part in sight of walks over the tree.
type interpolation struct{ *hclsyntax.ParenthesesExpr }

// Interpolations returns parts that give a template the same result as these do, sooner.
func Interpolations(parts []hclsyntax.Expression) []hclsyntax.Expression {
	faster := slices.Clone(parts)
	for i, part := range parts {
		if _, literal := part.(*hclsyntax.LiteralValueExpr); !literal {
			faster[i] = interpolation{&hclsyntax.ParenthesesExpr{Expression: part, SrcRange: part.Range()}}
		}
	}
	return faster
}

func (n interpolation) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	v, diags := n.Expression.Value(ctx)
	if v.Type() == cty.Number && isPlain(v) {
		v = cty.StringVal(string(schema.AppendNumber(nil, v.AsBigFloat())))
	}
	return v, diags
}
