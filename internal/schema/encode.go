package schema

import (
	"encoding/json"
	"maps"
	"math/big"
	"slices"
	"strconv"

	"github.com/zclconf/go-cty/cty"
	ctyjson "github.com/zclconf/go-cty/cty/json"
)

// EncodeJSON writes an object as state stores it, byte for byte as cty/json would.
func (b *Block) EncodeJSON(v cty.Value) ([]byte, error) {
	return appendJSON(make([]byte, 0, 32*len(b.members())), v, b.Type(), b)
}

// FormatJSON writes a value for ParseJSON to read with the value's own type, byte for byte as cty/json would.
func FormatJSON(v cty.Value) ([]byte, error) { return appendJSON(nil, v, v.Type(), nil) }

// appendJSON appends what cty/json's Marshal gives for v and ty, which is b's type unless b is nil.
// Where ty is dynamic, the value is wrapped with its type.
func appendJSON(dst []byte, v cty.Value, ty cty.Type, b *Block) ([]byte, error) {
	e := encoder{out: dst}
	if e.value(v, ty, b) {
		return e.out, nil
	}
	// The value needs converting or cannot be encoded. Both are rare, and cty knows what to do.
	encoded, err := ctyjson.Marshal(v, ty)
	return append(dst, encoded...), err
}

// encoder's methods report whether the value was known, unmarked and of the expected type.
type encoder struct{ out []byte }

// value takes the Block of the objects in ty, if there is one, for its sorted names.
func (e *encoder) value(v cty.Value, ty cty.Type, b *Block) bool {
	switch {
	case v.IsMarked() || !v.IsKnown():
		return false
	case ty == cty.DynamicPseudoType && v.Type() != cty.DynamicPseudoType:
		return e.dynamic(v)
	case v.IsNull():
		e.out = append(e.out, "null"...)
		return v.Type() == cty.DynamicPseudoType || sameKind(ty, v.Type())
	case !sameKind(ty, v.Type()) || ty.IsCapsuleType():
		return false
	case ty == cty.String:
		e.string(v.AsString())
	case ty == cty.Bool:
		e.out = strconv.AppendBool(e.out, v == cty.True)
	case ty == cty.Number:
		return e.number(v)
	case ty.IsObjectType():
		return e.object(v, ty, b)
	default:
		return e.elements(v, ty, b)
	}
	return true
}

func (e *encoder) dynamic(v cty.Value) bool {
	ty, err := v.Type().MarshalJSON()
	e.out = append(e.out, `{"value":`...)
	ok := err == nil && e.value(v, v.Type(), nil)
	e.out = append(append(append(e.out, `,"type":`...), ty...), '}')
	return ok
}

func (e *encoder) string(s string) {
	for i := range len(s) {
		if c := s[i]; c < ' ' || c > '~' || c == '"' || c == '\\' || c == '<' || c == '>' || c == '&' {
			quoted, _ := json.Marshal(s) // strings always encode
			e.out = append(e.out, quoted...)
			return
		}
	}
	e.out = append(append(append(e.out, '"'), s...), '"')
}

func (e *encoder) number(v cty.Value) bool {
	f := v.AsBigFloat()
	e.out = AppendNumber(e.out, f)
	return !f.IsInf()
}

// AppendNumber writes a number as cty does, but a whole one hundreds of times faster.
func AppendNumber(dst []byte, f *big.Float) []byte {
	// Beyond its precision, a whole number is written with its last digits rounded.
	if n, _ := f.Int64(); f.IsInt() && f.MantExp(nil) <= min(63, int(f.Prec())) && (n != 0 || !f.Signbit()) {
		return strconv.AppendInt(dst, n, 10)
	}
	return f.Append(dst, 'f', -1)
}

func (e *encoder) object(v cty.Value, ty cty.Type, b *Block) bool {
	types := ty.AttributeTypes()
	if len(types) != len(v.Type().AttributeTypes()) {
		return false
	}
	e.out = append(e.out, '{')
	if b == nil {
		for i, name := range slices.Sorted(maps.Keys(types)) {
			if !e.attribute(i, v, &member{name: name, ty: types[name]}) {
				return false
			}
		}
	} else {
		members := b.members()
		for i := range members {
			if !e.attribute(i, v, &members[i]) {
				return false
			}
		}
	}
	e.out = append(e.out, '}')
	return true
}

func (e *encoder) attribute(i int, object cty.Value, m *member) bool {
	e.separate(i)
	e.key(m.name)
	var b *Block
	if m.nested != nil {
		b = m.nested.Block
	}
	return hasAttribute(object, m.name) && e.value(object.GetAttr(m.name), m.ty, b)
}

func (e *encoder) elements(v cty.Value, ty cty.Type, b *Block) bool {
	if ty.IsTupleType() && ty.Length() != v.LengthInt() {
		return false
	}
	brackets := "[]"
	if ty.IsMapType() {
		brackets = "{}"
	}
	e.out = append(e.out, brackets[0])
	for i, it := 0, v.ElementIterator(); it.Next(); i++ {
		key, item := it.Element()
		e.separate(i)
		if ty.IsMapType() {
			e.key(key.AsString())
		}
		if !e.value(item, elementType(ty, i), b) {
			return false
		}
	}
	e.out = append(e.out, brackets[1])
	return true
}

func elementType(ty cty.Type, i int) cty.Type {
	if ty.IsTupleType() {
		return ty.TupleElementType(i)
	}
	return ty.ElementType()
}

func (e *encoder) separate(i int) {
	if i > 0 {
		e.out = append(e.out, ',')
	}
}

func (e *encoder) key(name string) {
	e.string(name)
	e.out = append(e.out, ':')
}
