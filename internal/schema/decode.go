package schema

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"strconv"
	"unicode/utf8"

	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"github.com/terrace-iac/terrace/internal/limit"
)

// DecodeJSON reads an object as state stores it. See ParseJSON.
func (b *Block) DecodeJSON(stored []byte) (cty.Value, error) { return ParseJSON(stored, b.Type()) }

// ParseJSON reads what appendJSON writes. It drops attributes that ty lacks, makes missing ones null,
// and converts between primitives as cty/json does. An error names the place but not the value.
func ParseJSON(data []byte, ty cty.Type) (cty.Value, error) {
	if !json.Valid(data) {
		return cty.NilVal, errors.New("the value is not valid JSON")
	}
	d := decoder{data: data}
	v := d.value(ty)
	switch {
	case d.err == nil:
		return v, nil
	case len(d.path) == 0:
		return cty.NilVal, d.err
	}
	return cty.NilVal, d.path.NewErrorf("%s: %s", FormatPath(d.path), d.err)
}

// decoder builds values in one pass over text that is known to be valid JSON.
type decoder struct {
	data    []byte
	at      int
	dynamic bool // a dynamic value has been read, so elements may differ in type

	err  error
	path cty.Path // to err, built on the way out
}

func (d *decoder) fail(format string, args ...any) cty.Value {
	d.err = fmt.Errorf(format, args...)
	return cty.NilVal
}

func (d *decoder) failedAt(step cty.PathStep) cty.Value {
	d.path = append(cty.Path{step}, d.path...)
	return cty.NilVal
}

// peek moves to the next token. In valid JSON, commas and colons tell nothing.
func (d *decoder) peek() byte {
	for {
		if c := d.data[d.at]; c > ' ' && c != ',' && c != ':' {
			return c
		}
		d.at++
	}
}

// more reports whether the open array or object has another element, and closes it if not.
func (d *decoder) more() bool {
	if c := d.peek(); c != ']' && c != '}' {
		return true
	}
	d.at++
	return false
}

// raw takes the text of the next value.
func (d *decoder) raw() []byte {
	first := d.peek()
	start := d.at
	d.at++
	switch first {
	case '{', '[':
		for d.more() {
			d.raw()
		}
	case '"':
		for ; d.data[d.at] != '"'; d.at++ {
			if d.data[d.at] == '\\' {
				d.at++
			}
		}
		d.at++
	default:
		for d.at < len(d.data) && d.data[d.at] > ' ' && d.data[d.at] != ',' && d.data[d.at] != ']' && d.data[d.at] != '}' {
			d.at++
		}
	}
	return d.data[start:d.at]
}

// text takes a string's content, or a number or bool as it is written.
func (d *decoder) text() string {
	raw := d.raw()
	if raw[0] != '"' {
		return string(raw)
	}
	if bytes.IndexByte(raw, '\\') < 0 && utf8.Valid(raw) {
		return string(raw[1 : len(raw)-1])
	}
	var s string
	d.err = json.Unmarshal(raw, &s)
	return s
}

func (d *decoder) value(ty cty.Type) cty.Value {
	first := d.peek()
	d.dynamic = d.dynamic || ty == cty.DynamicPseudoType
	switch {
	case first == 'n':
		d.at += len("null")
		return cty.NullVal(ty)
	case first == '{' && ty == cty.DynamicPseudoType:
		return d.wrapped()
	case first == '{' && ty.IsObjectType():
		return d.object(ty)
	case first == '{' && ty.IsMapType():
		return d.mapping(ty.ElementType())
	case first == '[' && (isSequence(ty) || ty.IsSetType()):
		return d.sequence(ty)
	case first == '{' || first == '[':
	case ty == cty.String:
		return cty.StringVal(d.text())
	case ty == cty.Number:
		return d.number()
	case ty == cty.Bool && (first == 't' || first == 'f'):
		d.raw()
		return cty.BoolVal(first == 't')
	case ty == cty.Bool && first == '"':
		if v, err := convert.Convert(cty.StringVal(d.text()), ty); err == nil {
			return v
		}
	}
	return d.fail("expected a value of type %s", ty.FriendlyName())
}

func (d *decoder) number() cty.Value {
	const precision = 512 // what cty gives to every number that it parses
	text := d.text()
	if n, err := strconv.ParseInt(text, 10, 64); err == nil && text != "-0" {
		return cty.NumberVal(new(big.Float).SetPrec(precision).SetInt64(n))
	}
	if limit.HasHugeExponent(text) {
		return d.fail("%w", limit.ErrExponent)
	}
	v, err := cty.ParseNumberVal(text)
	if err != nil {
		return d.fail("expected a value of type number")
	}
	return v
}

// wrapped reads {"value": ..., "type": ...}.
func (d *decoder) wrapped() cty.Value {
	value, typeText := -1, []byte(nil)
	for d.at++; d.more(); {
		switch d.text() {
		case "value":
			value = d.at
			d.raw()
		case "type":
			typeText = d.raw()
		default:
			return d.fail("a dynamic value must have only a value and a type")
		}
	}
	ty, ok := parseType(typeText)
	if value < 0 || !ok {
		return d.fail("a dynamic value must have a value and a valid type")
	}
	end := d.at
	d.at = value
	v := d.value(ty)
	d.at = end
	return v
}

func parseType(text []byte) (ty cty.Type, ok bool) {
	defer func() { _ = recover() }() // cty panics on some damaged types
	if ty.UnmarshalJSON(text) != nil {
		return ty, false
	}
	return ty.WithoutOptionalAttributesDeep(), true
}

func (d *decoder) object(ty cty.Type) cty.Value {
	types := ty.AttributeTypes()
	values := make(map[string]cty.Value, len(types))
	for d.at++; d.more(); {
		name := d.text()
		attrType, ok := types[name]
		if !ok && ty.HasAttribute(name) { // which normalises it
			return d.fail("an attribute's name is not in Unicode's normal form C")
		}
		if !ok {
			d.raw()
			continue
		}
		if values[name] = d.value(attrType); d.err != nil {
			return d.failedAt(cty.GetAttrStep{Name: name})
		}
	}
	if len(values) < len(types) {
		for name, attrType := range types {
			if _, ok := values[name]; !ok {
				values[name] = cty.NullVal(attrType)
			}
		}
	}
	return cty.ObjectVal(values)
}

func (d *decoder) mapping(ty cty.Type) cty.Value {
	values := map[string]cty.Value{}
	for d.at++; d.more(); {
		key := d.text()
		if values[key] = d.value(ty); d.err != nil {
			return d.failedAt(cty.IndexStep{Key: cty.UnknownVal(cty.String)}) // the key may be a secret
		}
	}
	switch {
	case len(values) == 0:
		return cty.MapValEmpty(ty)
	case d.dynamic && !cty.CanMapVal(values):
		return d.fail("the elements differ in type")
	}
	return cty.MapVal(values)
}

func (d *decoder) sequence(ty cty.Type) cty.Value {
	var values []cty.Value
	for d.at++; d.more(); {
		i := len(values)
		if ty.IsTupleType() && i == ty.Length() {
			return d.fail("expected %d elements", i)
		}
		if values = append(values, d.value(elementType(ty, i))); d.err != nil {
			return d.failedAt(cty.IndexStep{Key: cty.NumberIntVal(int64(i))})
		}
	}
	switch {
	case ty.IsTupleType() && len(values) < ty.Length():
		return d.fail("expected %d elements", ty.Length())
	case ty.IsTupleType():
		return cty.TupleVal(values)
	case len(values) == 0 && ty.IsSetType():
		return cty.SetValEmpty(ty.ElementType())
	case len(values) == 0:
		return cty.ListValEmpty(ty.ElementType())
	case d.dynamic && !cty.CanListVal(values):
		return d.fail("the elements differ in type")
	case ty.IsSetType():
		return cty.SetVal(values)
	}
	return cty.ListVal(values)
}
