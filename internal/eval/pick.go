package eval

import (
	"math/big"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
)

// picker is a call of lookup, element, length or keys. cty walks every argument before a call,
// so a function that needs one member would read all of them, and take time in proportion.
// Each shortcut covers the plain case and leaves the rest, errors included, to the function.
type picker struct {
	*hclsyntax.FunctionCallExpr
	shortcut shortcut
}

// A shortcut gets a known collection without its marks. It may shrink args[0] and still decline.
type shortcut func(from Parts, args []evaluated) (cty.Value, bool)

var shortcuts = map[string]struct {
	pick        shortcut
	least, most int
}{
	"lookup":  {pickByName, 2, 3},
	"element": {pickByPosition, 2, 2},
	"length":  {countMembers, 1, 1},
	"keys":    {nameMembers, 1, 1},
}

func (n picker) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	return force(n, ctx, &n.NameRange)
}

func (n picker) narrow(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	parts, diags := open(n.Args[0], ctx, &n.NameRange)
	args := []evaluated{{n.Args[0], parts.Members, diags}}
	for _, arg := range n.Args[1:] {
		v, more := arg.Value(ctx)
		args, diags = append(args, evaluated{arg, v, more}), append(diags, more...)
	}
	if diags.HasErrors() {
		return cty.DynamicVal, diags
	}
	if parts.Lazy && len(args) > 1 && !args[1].value.IsKnown() {
		return hidden(ctx, n.Args[1], diags)
	}
	var marks cty.ValueMarks
	if parts.Members, marks = parts.Members.Unmark(); parts.Members.IsKnown() && !parts.Members.IsNull() {
		if v, ok := n.shortcut(parts, args); ok {
			return v.WithMarks(marks), diags
		}
	}
	call := *n.FunctionCallExpr
	call.Args = make([]hclsyntax.Expression, len(args))
	for i, arg := range args {
		call.Args[i] = arg
	}
	return call.Value(ctx)
}

func plainKey(arg evaluated, ty cty.Type) (cty.Value, cty.ValueMarks, bool) {
	key, marks := arg.value.Unmark()
	key, err := convert.Convert(key, ty)
	return key, marks, err == nil && key.IsKnown() && !key.IsNull()
}

func pickByName(from Parts, args []evaluated) (cty.Value, bool) {
	key, marks, ok := plainKey(args[1], cty.String)
	members, ty := from.Members, from.Members.Type()
	var shrunk cty.Value
	switch {
	case !ok:
		return cty.NilVal, false
	case ty.IsObjectType() && ty.HasAttribute(key.AsString()):
		return members.GetAttr(key.AsString()).WithMarks(marks), true
	case ty.IsObjectType():
		shrunk = cty.EmptyObjectVal
	case ty.IsMapType() && members.HasIndex(key).True():
		// The function still checks the default against the map's type.
		shrunk = cty.MapVal(map[string]cty.Value{key.AsString(): members.Index(key)})
	case ty.IsMapType():
		shrunk = cty.MapValEmpty(ty.ElementType())
	default:
		return cty.NilVal, false
	}
	args[0].value = shrunk.WithSameMarks(args[0].value)
	return cty.NilVal, false
}

func pickByPosition(from Parts, args []evaluated) (cty.Value, bool) {
	key, marks, ok := plainKey(args[1], cty.Number)
	if ty := from.Members.Type(); !ok || !ty.IsListType() && !ty.IsTupleType() {
		return cty.NilVal, false
	}
	position, accuracy := key.AsBigFloat().Int64()
	length := int64(from.Members.LengthInt())
	if accuracy != big.Exact || length == 0 {
		return cty.NilVal, false
	}
	member := from.Members.Index(cty.NumberIntVal((position%length + length) % length))
	return from.picked(member).WithMarks(marks), true
}

func countMembers(from Parts, _ []evaluated) (cty.Value, bool) {
	ty := from.Members.Type()
	if !ty.IsListType() && !ty.IsTupleType() && !ty.IsMapType() && !ty.IsObjectType() {
		return cty.NilVal, false
	}
	return cty.NumberIntVal(int64(from.Members.LengthInt())), true
}

// nameMembers has nothing to do: given the unread members, keys works on them as they are.
func nameMembers(Parts, []evaluated) (cty.Value, bool) { return cty.NilVal, false }

// membership is contains(list, x) where only x varies, so one pass over the list serves every call.
type membership struct {
	*hclsyntax.FunctionCallExpr
	set *invariant
}

func (n membership) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	call := *n.FunctionCallExpr
	wanted, diags := n.Args[1].Value(ctx)
	if len(diags) == 0 && isPlainString(wanted) && !tracks(ctx, n.set.refs) {
		if set, _ := n.set.Value(ctx); !set.IsNull() {
			return set.HasIndex(wanted), nil
		}
	}
	call.Args = []hclsyntax.Expression{n.Args[0], evaluated{n.Args[1], wanted, diags}}
	return call.Value(ctx)
}

func isPlainString(v cty.Value) bool {
	return v.Type() == cty.String && !v.IsMarked() && v.IsKnown() && !v.IsNull()
}

// stringSet is a map whose keys are the members of a sequence, or null unless all are plain strings.
type stringSet struct{ hclsyntax.Expression }

func (n stringSet) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	v, diags := n.Expression.Value(ctx)
	none, ty := cty.NullVal(cty.Map(cty.Bool)), v.Type()
	if len(diags) > 0 || v.IsMarked() || !v.IsKnown() || v.IsNull() || !ty.IsListType() && !ty.IsSetType() && !ty.IsTupleType() || v.LengthInt() == 0 {
		return none, nil
	}
	members := map[string]cty.Value{}
	for _, member := range v.Elements() {
		if !isPlainString(member) {
			return none, nil
		}
		members[member.AsString()] = cty.True
	}
	return cty.MapVal(members), nil
}

// comparison is == or !=. Filters compare strings millions of times, and HCL makes each a function call.
type comparison struct{ *hclsyntax.BinaryOpExpr }

func (n comparison) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	left, leftDiags := n.LHS.Value(ctx)
	right, rightDiags := n.RHS.Value(ctx)
	if len(leftDiags)+len(rightDiags) == 0 && isPlainString(left) && isPlainString(right) {
		return cty.BoolVal((left.AsString() == right.AsString()) == (n.Op == hclsyntax.OpEqual)), nil
	}
	expr := *n.BinaryOpExpr
	expr.LHS, expr.RHS = evaluated{n.LHS, left, leftDiags}, evaluated{n.RHS, right, rightDiags}
	return expr.Value(ctx)
}
