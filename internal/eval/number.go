package eval

import (
	"fmt"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/limit"
)

// bounded is an operand or a result of arithmetic. A number with a huge exponent is cheap to make,
// but takes minutes to add to, compare or write out.
type bounded struct{ hclsyntax.Expression }

func (n bounded) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	v, diags := n.Expression.Value(ctx)
	if limit.HugeNumber(v, cty.Number) {
		return cty.UnknownVal(cty.Number).WithSameMarks(v), append(diags, diag.Error(n.Range(), "Number out of range",
			fmt.Sprintf("This value is too large or too close to zero: %s.", limit.ErrExponent))...)
	}
	return v, diags
}

// operand bounds a node that an operator converts to a number. Literal numbers were checked with their file.
func operand(node hclsyntax.Expression, op *hclsyntax.Operation) hclsyntax.Expression {
	literal, ok := node.(*hclsyntax.LiteralValueExpr)
	if _, done := node.(bounded); done || ok && literal.Val.Type() == cty.Number || op.Impl.Params()[0].Type != cty.Number {
		return node
	}
	return bounded{node}
}
