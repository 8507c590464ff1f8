package limit

import (
	"slices"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
)

// Every parsed expression points at HCL's own table of operators, so a guard there holds in
// configurations, templates, variables files and units alike, whoever evaluates them.
func init() {
	for _, op := range []*hclsyntax.Operation{
		hclsyntax.OpAdd, hclsyntax.OpSubtract, hclsyntax.OpMultiply, hclsyntax.OpDivide, hclsyntax.OpModulo, hclsyntax.OpNegate,
		hclsyntax.OpLessThan, hclsyntax.OpLessThanOrEqual, hclsyntax.OpGreaterThan, hclsyntax.OpGreaterThanOrEqual,
	} {
		op.Impl = bounded(op.Impl, op.Type)
	}
}

// bounded refuses a huge operand or result, which is cheap to make but takes minutes to add to, compare or write out.
func bounded(operator function.Function, result cty.Type) function.Function {
	params := operator.Params()
	for i := range params {
		params[i].AllowUnknown, params[i].AllowDynamicType, params[i].AllowMarked = true, true, true
	}
	huge := func(v cty.Value) bool { return HugeNumber(v, cty.Number) }
	return function.New(&function.Spec{
		Params: params,
		Type:   function.StaticReturnType(result),
		Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
			if slices.ContainsFunc(args, huge) {
				return cty.NilVal, ErrExponent
			}
			v, err := operator.Call(args)
			if err == nil && huge(v) {
				return cty.NilVal, ErrExponent
			}
			return v, err
		},
	})
}
