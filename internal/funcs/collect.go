package funcs

import (
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"

	"github.com/terrace-iac/terrace/internal/limit"
)

// Convert is convert.Convert, but linear for what a for expression gives: a long tuple or object
// of like elements. cty compares the type of each element with that of every other.
// It refuses to make a number that is past the limit.
func Convert(v cty.Value, want cty.Type) (cty.Value, error) {
	if limit.HugeNumber(v, want) {
		return cty.NilVal, limit.ErrExponent
	}
	return convert.Convert(collect(v, want), want)
}

// collect turns a tuple into a list, or an object into a map, if want is such a collection
// and the elements plainly come to one type. Otherwise it returns v.
func collect(v cty.Value, want cty.Type) cty.Value {
	plain, marks := v.Unmark()
	sequence := plain.Type().IsTupleType() && (want.IsListType() || want.IsSetType())
	mapping := plain.Type().IsObjectType() && want.IsMapType()
	if (!sequence && !mapping) || !present(plain) || plain.LengthInt() == 0 {
		return v
	}
	elements := plain.AsValueSlice()
	for i, element := range elements {
		if target := want.ElementType(); !target.HasDynamicTypes() {
			var err error
			if elements[i], err = convert.Convert(collect(element, target), target); err != nil {
				return v
			}
		}
		if t := elements[i].Type(); t == cty.DynamicPseudoType || !t.Equals(elements[0].Type()) {
			return v
		}
	}
	if sequence {
		return cty.ListVal(elements).WithMarks(marks)
	}
	byKey := make(map[string]cty.Value, len(elements))
	for key := range plain.Elements() {
		byKey[key.AsString()] = elements[len(byKey)]
	}
	return cty.MapVal(byKey).WithMarks(marks)
}

// collecting makes f convert its arguments with Convert, which HCL would otherwise do with cty's.
func collecting(f function.Function) function.Function {
	params, rest := f.Params(), f.VarParam()
	untyped := func(p function.Parameter) function.Parameter { return raw(dynamic(p.Name)) }
	return around(f, untyped, func(args []cty.Value) (cty.Value, error) {
		converted := make([]cty.Value, len(args))
		for i, arg := range args {
			param := rest
			if i < len(params) {
				param = &params[i]
			}
			var err error
			if converted[i], err = Convert(arg, param.Type); err != nil {
				if arg.ContainsMarked() {
					err = errSecret // it may quote a key
				}
				return cty.NilVal, function.NewArgError(i, err)
			}
		}
		return f.Call(converted)
	})
}

func setProductFunc() function.Function {
	product := checked(stdlib.SetProductFunc, checkProduct)
	return around(product, raw, func(args []cty.Value) (cty.Value, error) {
		lists := make([]cty.Value, len(args))
		for i, arg := range args {
			lists[i] = collect(arg, cty.List(cty.DynamicPseudoType))
		}
		return product.Call(lists)
	})
}
