package schema

import (
	"maps"
	"reflect"
	"slices"

	"github.com/zclconf/go-cty/cty"
)

// Equal reports whether two unmarked values are known to be equal: whether a.Equals(b) is known
// and true. That method walks both values again at every level.
func Equal(a, b cty.Value) bool {
	if a.IsNull() || b.IsNull() {
		return a.IsNull() && b.IsNull()
	}
	return sameType(a.Type(), b.Type()) && sameContent(a, b, false)
}

// Unchanged is Equal where before is wholly known. It takes no time if after is that very value,
// as a provider's answer is when nothing has changed.
func Unchanged(before, after cty.Value) bool {
	return reflect.DeepEqual(before, after) || Equal(before, after)
}

// alike is a looser Equal: any unknown matches any other, and nulls and empty collections need not
// agree on their types. Providers drop refinements, and dynamic attributes lose the types of nulls.
func alike(a, b cty.Value) bool { return sameContent(a, b, true) }

func sameContent(a, b cty.Value, unknownsMatch bool) bool {
	ty := a.Type()
	switch {
	case !a.IsKnown() || !b.IsKnown():
		return unknownsMatch && a.IsKnown() == b.IsKnown()
	case a.IsNull() || b.IsNull():
		return a.IsNull() && b.IsNull()
	case !sameKind(ty, b.Type()):
		return false
	case ty == cty.String:
		return a.AsString() == b.AsString()
	case ty == cty.Bool:
		return a == b
	case ty == cty.Number:
		return sameNumber(a, b)
	case ty.IsCapsuleType():
		return a.RawEquals(b)
	case a.LengthInt() != b.LengthInt():
		return false
	case ty.IsSetType():
		return sameSet(a, b, unknownsMatch)
	}
	return pairwise(a, b, func(x, y cty.Value) bool { return sameContent(x, y, unknownsMatch) })
}

// pairwise reports whether the members of two values of one kind and length match, key by key. They are not sets.
func pairwise(a, b cty.Value, match func(x, y cty.Value) bool) bool {
	ty := a.Type()
	if ty.IsObjectType() {
		for name := range ty.AttributeTypes() {
			if !hasAttribute(b, name) || !match(a.GetAttr(name), b.GetAttr(name)) {
				return false
			}
		}
		return true
	}
	if a.LengthInt() == 0 {
		return true
	}
	for it := a.ElementIterator(); it.Next(); {
		if key, x := it.Element(); ty.IsMapType() && b.HasIndex(key) != cty.True || !match(x, b.Index(key)) {
			return false
		}
	}
	return true
}

// Known is v.IsWhollyKnown() for an unmarked value, without sorting the attributes of each object.
func Known(v cty.Value) bool {
	switch ty := v.Type(); {
	case !present(v) || !v.CanIterateElements() || v.LengthInt() == 0:
		return v.IsKnown()
	case ty.IsObjectType():
		for name := range ty.AttributeTypes() {
			if !Known(v.GetAttr(name)) {
				return false
			}
		}
		return true
	}
	for it := v.ElementIterator(); it.Next(); {
		if _, element := it.Element(); !Known(element) {
			return false
		}
	}
	return true
}

// sameNumber leaves fractions to cty, for which 0.1 is the same at any precision.
func sameNumber(a, b cty.Value) bool {
	if x, y := a.AsBigFloat(), b.AsBigFloat(); x.IsInt() || y.IsInt() {
		return x.Cmp(y) == 0
	}
	return a.RawEquals(b)
}

// sameSet compares sets of one length.
func sameSet(a, b cty.Value, unknownsMatch bool) bool {
	// Listing a set hashes its elements many times over, which costs far more than reflection.
	if reflect.DeepEqual(a, b) {
		return unknownsMatch || a.IsWhollyKnown()
	}
	xs, ys := a.AsValueSlice(), b.AsValueSlice()
	for i, x := range xs {
		// Equal sets list their elements in one order, except for those whose hashes tie.
		j := slices.IndexFunc(ys[i:], func(y cty.Value) bool { return sameContent(x, y, unknownsMatch) })
		if j < 0 {
			return false
		}
		ys[i], ys[i+j] = ys[i+j], ys[i]
	}
	return true
}

func sameKind(a, b cty.Type) bool {
	switch {
	case a.IsObjectType():
		return b.IsObjectType()
	case a.IsTupleType():
		return b.IsTupleType()
	case a.IsListType():
		return b.IsListType()
	case a.IsSetType():
		return b.IsSetType()
	case a.IsMapType():
		return b.IsMapType()
	}
	return a.Equals(b)
}

// sameType is a.Equals(b) for the types of values. It stops at object types that are shared, as
// those of absent blocks are, however large they may be.
func sameType(a, b cty.Type) bool {
	switch {
	case !sameKind(a, b):
		return false
	case a.IsCollectionType():
		return sameType(a.ElementType(), b.ElementType())
	case a.IsTupleType():
		return slices.EqualFunc(a.TupleElementTypes(), b.TupleElementTypes(), sameType)
	case !a.IsObjectType():
		return true
	}
	x, y := a.AttributeTypes(), b.AttributeTypes()
	return reflect.ValueOf(x).Pointer() == reflect.ValueOf(y).Pointer() || maps.EqualFunc(x, y, sameType)
}
