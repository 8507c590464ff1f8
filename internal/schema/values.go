package schema

import "github.com/zclconf/go-cty/cty"

// Empty is what an empty body decodes to.
func (b *Block) Empty() cty.Value {
	members := b.members()
	values := make(map[string]cty.Value, len(members))
	for i := range members {
		values[members[i].name] = members[i].empty()
	}
	return cty.ObjectVal(values)
}

func (m *member) empty() cty.Value {
	if m.attr != nil {
		return cty.NullVal(m.ty)
	}
	dynamic := m.ty == cty.DynamicPseudoType
	switch nesting := m.nested.Nesting; {
	case nesting == Group:
		return m.nested.Empty()
	case nesting == List && dynamic:
		return cty.EmptyTupleVal
	case nesting == List:
		return cty.ListValEmpty(m.nested.Type())
	case nesting == Map && dynamic:
		return cty.EmptyObjectVal
	case nesting == Map:
		return cty.MapValEmpty(m.nested.Type())
	case nesting == Set:
		return cty.SetValEmpty(m.nested.Type())
	}
	return cty.NullVal(m.ty)
}

// orEmpty reads a null where blocks belong as no blocks.
func (m *member) orEmpty(v cty.Value) cty.Value {
	if m.attr == nil && v.IsNull() {
		return m.empty()
	}
	return v
}

// Normalize makes null list, set and group blocks empty, at any depth. It leaves attributes alone.
func (b *Block) Normalize(v cty.Value) cty.Value {
	v, _ = b.replace(v, neverNull, func(m *member, old cty.Value) (cty.Value, bool) {
		return m.orEmpty(old), old.IsNull()
	})
	return v
}

// WithoutWriteOnly makes the write-only attributes null.
func (b *Block) WithoutWriteOnly(v cty.Value) cty.Value { return b.without(v, writeOnly) }

func (b *Block) without(v cty.Value, t trait) cty.Value {
	v, _ = b.replace(v, t, func(m *member, old cty.Value) (cty.Value, bool) {
		return cty.NullVal(m.ty), !old.IsNull()
	})
	return v
}

// AttributesAsBlocks reports whether attributes that are lists or sets of objects may be written
// as blocks, which is so unless the schema uses something that SDKv2 cannot express.
func (b *Block) AttributesAsBlocks() bool { return !b.has(beyondSDK) }

// HoldsObjects reports whether a type is a list or set of objects, as those of attributes written as blocks are.
func HoldsObjects(ty cty.Type) bool {
	return (ty.IsListType() || ty.IsSetType()) && ty.ElementType().IsObjectType()
}
