package funcs

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	yaml "github.com/zclconf/go-cty-yaml"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"

	"github.com/terrace-iac/terrace/internal/mark"
)

// agree fails unless both functions give the same value, or both fail.
func agree(t *testing.T, name string, library function.Function, arg cty.Value) (cty.Value, bool) {
	t.Helper()
	ours := Table(Options{})[name]
	want, wantErr := library.Call([]cty.Value{arg})
	for range 2 { // the second may be remembered
		got, err := ours.Call([]cty.Value{arg})
		if (err == nil) != (wantErr == nil) || err == nil && !got.RawEquals(want) {
			t.Fatalf("%s(%#v) gave %#v, %v; the library gives %#v, %v", name, arg, got, err, want, wantErr)
		}
	}
	return want, wantErr == nil
}

func FuzzDocumentsAgreeWithTheLibraries(f *testing.F) {
	for _, seed := range []string{
		`null`, `[]`, `{}`, ``, `1 2`, `[1,`, `{"a":null,"b":[null,-0,1.50,1e3,9223372036854775808]}`, `{"a":1,"a":2}`, `{"a":1,"a":"x"}`,
		`{"e\u0301":"e\u0301 <&> \ud83d"}`, `{"e\u0301":1,"\u00e9":2}`, `{"a":{"value":1,"type":"number"}}`, `["1",true]`,
		"a: &x {b: [1, ~, 0x1f, 2001-02-03]}\nc: *x\nd:\n  <<: *x\n  e: !!binary aGk=", "- a\n- - .inf", "1: n\ntrue: y", "---\n", "a\n---\nb", "&a [*a]",
		"[" + strings.Repeat(`"long enough to be remembered",`, 20) + "1]",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		arg := cty.StringVal(text)
		if checkJSON([]cty.Value{arg}) != nil || checkYAML([]cty.Value{arg}) != nil {
			t.Skip("past a limit")
		}
		for name, library := range map[string]function.Function{"jsondecode": stdlib.JSONDecodeFunc, "yamldecode": yaml.YAMLDecodeFunc} {
			if v, ok := agree(t, name, library, arg); ok {
				agree(t, name, library, arg.Mark(mark.Sensitive))
				agree(t, "jsonencode", stdlib.JSONEncodeFunc, v)
				agree(t, "jsonencode", stdlib.JSONEncodeFunc, cty.TupleVal([]cty.Value{v, cty.DynamicVal}))
				agree(t, "jsonencode", stdlib.JSONEncodeFunc, cty.TupleVal([]cty.Value{v.Mark(mark.Sensitive)}))
			}
		}
	})
}

func TestInterpolationsAgreeWithHCL(t *testing.T) {
	for _, part := range []string{"0", "-0", "0 * -1", "-7", "1.5", "1 / 3", "1 / 0", "9223372036854775807", "9223372036854775808", "1e30", "n", "s", "u", "null", "[]"} {
		template, _ := hclsyntax.ParseTemplate(fmt.Appendf(nil, "<${%s}>", part), "", hcl.InitialPos)
		scope := &hcl.EvalContext{Variables: map[string]cty.Value{
			"n": cty.NumberFloatVal(1 << 60), "s": cty.NumberIntVal(1).Mark(mark.Sensitive), "u": cty.UnknownVal(cty.Number),
		}}
		faster := &hclsyntax.TemplateExpr{Parts: Interpolations(template.(*hclsyntax.TemplateExpr).Parts)}
		want, wantDiags := template.Value(scope)
		got, diags := faster.Value(scope)
		if !got.RawEquals(want) || diags.Error() != wantDiags.Error() || len(faster.Variables()) != len(template.Variables()) {
			t.Errorf("%s gave %#v, %v; HCL gives %#v, %v", part, got, diags, want, wantDiags)
		}
	}
}
