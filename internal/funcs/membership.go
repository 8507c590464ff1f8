package funcs

import (
	"errors"
	"slices"

	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
	"github.com/zclconf/go-cty/cty/function"
)

// members is a set of known values of one type. It keeps the functions below linear.
type members map[int][]cty.Value

func (m members) has(v cty.Value) bool {
	return slices.ContainsFunc(m[bucket(v)], func(member cty.Value) bool { return member.Equals(v).True() })
}

// add reports whether v is new.
func (m members) add(v cty.Value) bool {
	if m.has(v) {
		return false
	}
	key := bucket(v)
	m[key] = append(m[key], v)
	return true
}

func bucket(v cty.Value) int {
	if v.Type() == cty.Number && !v.IsNull() && v.AsBigFloat().Sign() == 0 {
		return 0 // -0 equals 0, but cty hashes it differently.
	}
	return v.Hash()
}

func typeOfFirst(args []cty.Value) (cty.Type, error) { return args[0].Type(), nil }

func distinctFunc() function.Function {
	return function.New(&function.Spec{
		Params:       []function.Parameter{listOf("list", cty.DynamicPseudoType)},
		Type:         typeOfFirst,
		RefineResult: notNull,
		Impl: func(args []cty.Value, want cty.Type) (cty.Value, error) {
			if !args[0].IsWhollyKnown() {
				return cty.UnknownVal(want), nil
			}
			seen := members{}
			firsts := slices.DeleteFunc(args[0].AsValueSlice(), func(v cty.Value) bool { return !seen.add(v) })
			return list(want.ElementType(), firsts), nil
		},
	})
}

func matchKeysFunc() function.Function {
	keyType := func(args []cty.Value) cty.Type {
		t, _ := convert.UnifyUnsafe([]cty.Type{args[1].Type(), args[2].Type()})
		return t
	}
	return function.New(&function.Spec{
		Params: []function.Parameter{
			listOf("values", cty.DynamicPseudoType), listOf("keys", cty.DynamicPseudoType), listOf("searchset", cty.DynamicPseudoType),
		},
		Type: func(args []cty.Value) (cty.Type, error) {
			if keyType(args) == cty.NilType {
				return cty.NilType, errors.New("keys and searchset must be of the same type")
			}
			return typeOfFirst(args)
		},
		RefineResult: notNull,
		Impl: func(args []cty.Value, want cty.Type) (cty.Value, error) {
			keys, keysErr := Convert(args[1], keyType(args))
			search, searchErr := Convert(args[2], keyType(args))
			if err := errors.Join(keysErr, searchErr); err != nil {
				return cty.NilVal, err
			}
			return matchKeys(args[0], keys, search, want)
		},
	})
}

func matchKeys(values, keys, search cty.Value, want cty.Type) (cty.Value, error) {
	switch {
	case values.LengthInt() != keys.LengthInt():
		return cty.NilVal, errors.New("length of keys and values should be equal")
	case search.LengthInt() == 0:
		return cty.ListValEmpty(want.ElementType()), nil
	case !values.IsWhollyKnown() || !keys.IsWhollyKnown() || !search.IsWhollyKnown():
		return cty.UnknownVal(want), nil
	}
	wanted := members{}
	for _, key := range search.Elements() {
		wanted.add(key)
	}
	var matched []cty.Value
	for i, key := range keys.Elements() {
		if wanted.has(key) {
			matched = append(matched, values.Index(i))
		}
	}
	return list(want.ElementType(), matched), nil
}
