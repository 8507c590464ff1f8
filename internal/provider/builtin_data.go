package provider

import (
	"context"
	"encoding/json"

	"github.com/google/uuid"
	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/addr"
)

// The methods in this file are terraform_data, the built-in provider's one managed resource.

func newDataObject(id, triggers cty.Value) Object {
	none := cty.NullVal(cty.DynamicPseudoType)
	return Object{Value: cty.ObjectVal(map[string]cty.Value{"id": id, "input": none, "output": none, "triggers_replace": triggers})}
}

func (*builtin) Upgrade(_ context.Context, typ string, stored Stored) (Object, hcl.Diagnostics) {
	if typ != dataType {
		return Object{}, unknownType(addr.Builtin, addr.Managed, typ)
	}
	if diags := checkVersion(addr.Builtin, "schema", stored.Version, 0); diags != nil {
		return Object{}, diags
	}
	v, err := builtinSchema().Resource(addr.Managed, dataType).DecodeJSON(stored.JSON)
	if err != nil {
		return Object{}, failure("Invalid object in the state", "This is not a %s: %s.", typ, err)
	}
	if v.IsNull() {
		return Object{}, failure("Invalid object in the state", "This %s has no attributes.", typ)
	}
	return Object{Value: v}, nil
}

func (*builtin) Move(_ context.Context, typ string, from addr.Provider, fromType string, stored Stored) (Object, hcl.Diagnostics) {
	if typ != dataType || fromType != "null_resource" || from.Namespace != "hashicorp" || from.Type != "null" {
		return Object{}, unsupportedMove(addr.Builtin, typ, fromType)
	}
	var source struct {
		ID       string
		Triggers map[string]*string
	}
	if err := json.Unmarshal(stored.JSON, &source); err != nil {
		return Object{}, failure("Invalid object in the state", "This is not a %s: %s.", fromType, err)
	}
	if source.Triggers == nil {
		return newDataObject(cty.StringVal(source.ID), cty.NullVal(cty.DynamicPseudoType)), nil
	}
	// An object, not a map, is what the same braces make in the new block.
	triggers := make(map[string]cty.Value, len(source.Triggers))
	for key, text := range source.Triggers {
		triggers[key] = cty.NullVal(cty.String)
		if text != nil {
			triggers[key] = cty.StringVal(*text)
		}
	}
	return newDataObject(cty.StringVal(source.ID), cty.ObjectVal(triggers)), nil
}

func (*builtin) Import(_ context.Context, typ, id string, identity cty.Value) (Answer, hcl.Diagnostics) {
	if typ != dataType {
		return Answer{}, unknownType(addr.Builtin, addr.Managed, typ)
	}
	if !identity.IsNull() {
		return Answer{}, failure("Cannot import by identity", "A %s has no identity. Import it by its id.", typ)
	}
	return Answer{Object: newDataObject(cty.StringVal(id), cty.NullVal(cty.DynamicPseudoType))}, nil
}

func (*builtin) Read(_ context.Context, _ string, current Object, _ cty.Value) (Answer, hcl.Diagnostics) {
	return Answer{Object: current}, nil
}

func (*builtin) Plan(_ context.Context, r Change) (Answer, hcl.Diagnostics) {
	answer := Answer{Object: r.Next}
	if r.Next.Value.IsNull() {
		return answer, nil
	}
	planned := r.Next.Value.AsValueMap()
	input, creating := planned["input"], r.Prior.IsNull()
	if !creating && !r.Prior.GetAttr("triggers_replace").RawEquals(planned["triggers_replace"]) {
		answer.RequiresReplace, creating = []cty.Path{cty.GetAttrPath("triggers_replace")}, true
	}
	switch {
	case creating:
		planned["id"], planned["output"] = cty.UnknownVal(cty.String).RefineNotNull(), input
		if !input.IsNull() {
			planned["output"] = cty.UnknownVal(input.Type())
		}
	case !r.Prior.GetAttr("input").RawEquals(input):
		planned["output"] = cty.UnknownVal(input.Type())
	default:
		return answer, nil
	}
	answer.Value = cty.ObjectVal(planned)
	return answer, nil
}

func (*builtin) Apply(_ context.Context, r Change) (Answer, hcl.Diagnostics) {
	if r.Next.Value.IsNull() {
		return Answer{Object: r.Next}, nil
	}
	result := r.Next.Value.AsValueMap()
	if !result["id"].IsKnown() {
		result["id"] = cty.StringVal(uuid.NewString())
	}
	if !result["output"].IsKnown() {
		result["output"] = result["input"]
	}
	return Answer{Object: Object{Value: cty.ObjectVal(result)}}, nil
}
