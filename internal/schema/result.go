package schema

import (
	"reflect"
	"slices"

	"github.com/zclconf/go-cty/cty"
)

// CheckResult lists, as cty.PathErrors, the values known in planned that are not the same in actual.
// As actual may be a final plan, what was unknown may stay so: after an apply, check that separately.
func (b *Block) CheckResult(planned, actual cty.Value) []error {
	var p problems
	p.resultObject(b, nil, planned, actual)
	return p
}

func (p *problems) resultObject(b *Block, path cty.Path, planned, actual cty.Value) {
	if !present(planned) || !present(actual) {
		if !fulfils(planned, actual) {
			p.resultValue(path, planned, actual)
		}
		return
	}
	members := b.members()
	for i := range members {
		m := &members[i]
		want, got := attribute(planned, m.name), attribute(actual, m.name)
		if want.IsNull() != got.IsNull() {
			want, got = m.orEmpty(want), m.orEmpty(got)
		}
		if !fulfils(want, got) {
			p.resultMember(m, path.GetAttr(m.name), want, got)
		}
	}
}

// resultMember finds the narrowest place to blame for a member that does not fulfil its plan.
func (p *problems) resultMember(m *member, path cty.Path, planned, actual cty.Value) {
	switch {
	case m.nested == nil || m.is(sensitive) || !present(planned) || !present(actual) || !sameKind(planned.Type(), actual.Type()):
		p.resultValue(path, planned, actual)
	case !m.nested.Nesting.single() && planned.LengthInt() != actual.LengthInt():
		p.add(path, "was planned with %d elements, but now has %d", planned.LengthInt(), actual.LengthInt())
	case m.nested.Nesting == Set:
		p.add(path, "no longer has the elements that were planned")
	default:
		nesting := m.nested.Nesting
		keys, objects := nesting.objects(planned)
		for i, key := range keys {
			p.resultObject(m.nested.Block, nesting.step(path, key, planned.Type()), objects[i], nesting.counterpart(actual, key))
		}
	}
}

func (p *problems) resultValue(path cty.Path, planned, actual cty.Value) {
	if !planned.IsKnown() {
		p.add(path, "is outside the type or range that was planned")
		return
	}
	p.add(path, "was %s in the plan, but is now %s", describe(planned), contrast(planned, actual))
}

// fulfils reports whether actual is planned with none, some or all of its unknowns filled in.
func fulfils(planned, actual cty.Value) bool {
	ty := planned.Type()
	switch {
	case !planned.IsKnown():
		return couldBe(planned, actual)
	case planned.IsNull() || !present(actual) || !planned.CanIterateElements() || !sameKind(ty, actual.Type()):
		return alike(planned, actual)
	case ty.IsSetType():
		return fulfilsSet(planned, actual)
	case planned.LengthInt() != actual.LengthInt():
		return false
	}
	return pairwise(planned, actual, fulfils)
}

// couldBe holds only primitives to their refinements: the length of a set is too easily misjudged.
func couldBe(unknown, actual cty.Value) bool {
	switch {
	case !actual.IsKnown() || unknown.Type() == cty.DynamicPseudoType:
		return true
	case actual.IsNull():
		return !unknown.Range().DefinitelyNotNull()
	case !unknown.Type().IsPrimitiveType():
		return actual.Type().TestConformance(unknown.Type()) == nil
	}
	included := unknown.Range().Includes(actual)
	return !included.IsKnown() || included.True()
}

// fulfilsSet wants a match on the other side for every element. Elements that held unknowns may
// turn out equal and merge, so the set may shrink, but it cannot grow.
func fulfilsSet(planned, actual cty.Value) bool {
	if reflect.DeepEqual(planned, actual) {
		return true
	}
	if actual.LengthInt() > planned.LengthInt() {
		return false
	}
	wants, gots := planned.AsValueSlice(), actual.AsValueSlice()
	unmatched := newPool(wants, gots)
	matched := make([]bool, len(gots))
	for _, want := range wants {
		if j := unmatched.take(want, func(j int) bool { return fulfils(want, gots[j]) }); j >= 0 {
			matched[j] = true
		} else if !slices.ContainsFunc(gots, func(got cty.Value) bool { return fulfils(want, got) }) {
			return false
		}
	}
	for j, got := range gots {
		if !matched[j] && !slices.ContainsFunc(wants, func(want cty.Value) bool { return fulfils(want, got) }) {
			return false
		}
	}
	return true
}
