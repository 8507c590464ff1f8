package provider

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"
	"google.golang.org/protobuf/proto"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/provider/plugin"
	"github.com/terrace-iac/terrace/internal/provider/wire"
	"github.com/terrace-iac/terrace/internal/schema"
)

// exchange is one request and its answer. It gathers the problems of each step, and sends nothing
// after an error, so that a caller can write the steps in a row and check once.
type exchange struct {
	client   *client
	resource *schema.Resource // what is being talked about
	echo     echo
	diags    hcl.Diagnostics
}

func (c *client) about(mode addr.Mode, typ string) *exchange {
	x := &exchange{client: c, resource: c.schema.Resource(mode, typ)}
	if x.resource == nil {
		x.resource = &schema.Resource{Block: new(schema.Block)}
		x.diags = unknownType(c.addr, mode, typ)
	}
	return x
}

func unknownType(p addr.Provider, mode addr.Mode, typ string) hcl.Diagnostics {
	return failure("Unknown resource type", "Provider %s has no %s resource type %q.", p.ForDisplay(), mode, typ)
}

func failure(summary, format string, args ...any) hcl.Diagnostics {
	return diag.Error(hcl.Range{}, summary, fmt.Sprintf(format, args...))
}

// fail adds an error whose detail continues from the provider's name.
func (x *exchange) fail(summary, format string, args ...any) {
	x.diags = append(x.diags, failure(summary, "Provider %s %s", x.client.addr.ForDisplay(), fmt.Sprintf(format, args...))...)
}

type diagnosed interface {
	proto.Message
	GetDiagnostics() []*wire.Diagnostic
}

// send leaves the answer empty if there is none.
func (x *exchange) send(ctx context.Context, m method, request proto.Message, answer diagnosed) {
	if x.diags.HasErrors() {
		return
	}
	var exit *plugin.Exit
	switch err := x.client.call(ctx, m, request, answer); {
	case err == nil:
		x.diags = append(x.diags, diagnostics(answer.GetDiagnostics())...)
	case !errors.As(err, &exit):
		x.fail("Provider did not answer", "%s.", err)
	case x.client.crashReported.Swap(true):
		x.fail("Provider crashed", "%s before it answered.", exit.What)
	default:
		x.fail("Provider crashed", "%s\n\nUnless something else ended it, such as a lack of memory, this is a bug to report to the provider's authors.", exit)
	}
}

func diagnostics(list []*wire.Diagnostic) hcl.Diagnostics {
	var diags hcl.Diagnostics
	for _, d := range list {
		converted := &hcl.Diagnostic{Severity: hcl.DiagError, Summary: d.Summary, Detail: d.Detail}
		if d.Severity == wire.Diagnostic_WARNING {
			converted.Severity = hcl.DiagWarning
		}
		if path := attributePath(d.Attribute); len(path) > 0 {
			converted.Extra = diag.About{Path: path}
		}
		diags = append(diags, converted)
	}
	return diags
}

func attributePath(p *wire.AttributePath) cty.Path {
	var path cty.Path
	for _, step := range p.GetSteps() {
		switch s := step.Selector.(type) {
		case *wire.AttributePath_Step_AttributeName:
			path = path.GetAttr(s.AttributeName)
		case *wire.AttributePath_Step_ElementKeyString:
			path = path.IndexString(s.ElementKeyString)
		case *wire.AttributePath_Step_ElementKeyInt:
			path = path.Index(cty.NumberIntVal(s.ElementKeyInt))
		default:
			return path
		}
	}
	return path
}

func (x *exchange) encode(v cty.Value, b *schema.Block) *wire.DynamicValue {
	if b == nil || x.diags.HasErrors() {
		return nil
	}
	encoded, err := encodeValue(v, b.Type())
	if err != nil {
		x.fail("Value does not fit the provider's schema", "cannot be sent this value: %s.", located(err))
	}
	return encoded
}

func (x *exchange) value(v cty.Value) *wire.DynamicValue { return x.encode(v, x.resource.Block) }

func (x *exchange) meta(v cty.Value) *wire.DynamicValue { return x.encode(v, x.client.schema.Meta()) }

func (x *exchange) identity(v cty.Value) *wire.ResourceIdentityData {
	if v.IsNull() || x.resource.Identity == nil {
		return nil
	}
	return &wire.ResourceIdentityData{IdentityData: x.encode(v, x.resource.Identity)}
}

func (x *exchange) decode(encoded *wire.DynamicValue, b *schema.Block) cty.Value {
	v, err := decodeValue(encoded, b.Type())
	if err != nil {
		x.fail("Provider gave an invalid answer", "answered with a value that does not fit its own schema: %s. This is a bug in the provider.", located(err))
		return cty.NullVal(b.Type())
	}
	return v
}

func (x *exchange) object(value *wire.DynamicValue, identity *wire.ResourceIdentityData, private []byte) Object {
	o := Object{Value: x.answered(value), Private: private}
	o.echo = x.echo
	if x.resource.Identity != nil && identity != nil {
		o.Identity = x.decode(identity.IdentityData, x.resource.Identity)
	}
	return o
}

// located names the attribute that an error is about. It stops before any key, which may be a secret.
func located(err error) string {
	var at cty.PathError
	if errors.As(err, &at) && len(at.Path) > 0 {
		if step, ok := at.Path[0].(cty.GetAttrStep); ok {
			return fmt.Sprintf("in %q, %s", step.Name, err)
		}
	}
	return err.Error()
}

func deferral(d *wire.Deferred) string {
	if d == nil {
		return ""
	}
	return strings.ToLower(d.Reason.String())
}
