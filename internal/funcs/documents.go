package funcs

import (
	"sync"

	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	ctyjson "github.com/zclconf/go-cty/cty/json"

	"github.com/terrace-iac/terrace/internal/mark"
	"github.com/terrace-iac/terrace/internal/schema"
)

// documentFunctions are the decoders of one run. A file may change, so instances that each decode
// the same one must each read it, but they need not each parse it.
func documentFunctions() table {
	group := table{}
	for _, name := range []string{"csvdecode", "jsondecode", "yamldecode"} {
		group[name] = remembering(pure()[name])
	}
	return group
}

// worthRemembering is the length of the shortest document whose value a run keeps.
const worthRemembering = 512

func remembering(decode function.Function) function.Function {
	var decoded sync.Map // text -> func() (cty.Value, error)
	return around(decode, raw, func(args []cty.Value) (cty.Value, error) {
		if !isPlain(args[0]) || len(args[0].AsString()) < worthRemembering {
			return decode.Call(args)
		}
		once, _ := decoded.LoadOrStore(args[0].AsString(), sync.OnceValues(func() (cty.Value, error) { return decode.Call(args) }))
		return once.(func() (cty.Value, error))()
	})
}

func isPlain(v cty.Value) bool { return !mark.Any(v) && !v.IsNull() && schema.Known(v) }

// quickly tries a faster way to f's result when its one argument is plain. f is left all the rest, errors included.
func quickly(f function.Function, try func(cty.Value) (cty.Value, error)) function.Function {
	return around(f, raw, func(args []cty.Value) (cty.Value, error) {
		if isPlain(args[0]) {
			if result, err := try(args[0]); err == nil {
				return result, nil
			}
		}
		return f.Call(args)
	})
}

func encodeJSON(v cty.Value) (cty.Value, error) {
	text, err := schema.FormatJSON(v)
	return cty.StringVal(string(text)), err
}

// decodeJSON takes linear time, where cty reads each value again for every level above it.
func decodeJSON(text cty.Value) (cty.Value, error) {
	src := []byte(text.AsString())
	t, err := ctyjson.ImpliedType(src)
	if err != nil {
		return cty.NilVal, err
	}
	return schema.ParseJSON(src, t)
}
