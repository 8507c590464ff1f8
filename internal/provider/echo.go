package provider

import (
	"bytes"
	"reflect"

	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/provider/wire"
)

// echo is how an object last crossed the wire. Most come back from each call as they went, and
// are then decoded once and encoded once.
type echo struct {
	value    cty.Value
	received []byte
	sent     *wire.DynamicValue // not what was received, whose text may not be normalised
}

// state is value for something that may be the provider's own last answer.
func (x *exchange) state(v cty.Value) *wire.DynamicValue {
	if !reflect.DeepEqual(v, x.echo.value) {
		return x.value(v)
	}
	if x.echo.sent == nil {
		x.echo.sent = x.value(v)
	}
	return x.echo.sent
}

// answered decodes a state, unless it is the provider's last answer over again.
func (x *exchange) answered(encoded *wire.DynamicValue) cty.Value {
	if got := encoded.GetMsgpack(); len(got) == 0 || !bytes.Equal(got, x.echo.received) {
		x.echo = echo{value: x.decode(encoded, x.resource.Block), received: got}
	}
	return x.echo.value
}
