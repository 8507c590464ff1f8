// Package funcs is the table of built-in functions: every one that OpenTofu or Terraform has.
//
// Results end up in state, so they equal the peers' to the byte, and are unknown, sensitive or
// ephemeral where theirs are. Two things differ on purpose: no error quotes a secret argument,
// and a call that would exhaust memory is refused.
package funcs

import (
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-cty-funcs/crypto"
	"github.com/hashicorp/hcl/v2/ext/tryfunc"
	yaml "github.com/zclconf/go-cty-yaml"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"

	"github.com/terrace-iac/terrace/internal/environ"
)

// Options is what the functions may know of a run.
type Options struct {
	// Dir is the absolute folder that relative paths start from.
	Dir string
	Env environ.Env
	// Now and UUID are nil while planning: timestamp, uuid and bcrypt then give unknown values.
	Now  func() time.Time
	UUID func() string
	// PlanTime is the result of plantimestamp, which is unknown if this is zero.
	PlanTime time.Time
	// Console adds the function type.
	Console bool
}

type table = map[string]function.Function

// Table returns every function, by its name and as core::NAME. The map is the caller's own.
// Templates look functions up in it, so they can also call those that the caller adds.
func Table(o Options) map[string]function.Function {
	all := maps.Clone(pure())
	files := folder{dir: o.Dir, home: o.Env.Home()}
	register(all, discreetly(files.functions()))
	register(all, discreetly(impureFunctions(o)))
	register(all, documentFunctions())
	register(all, newTemplates(files, o.Env, all).functions(nil, 0))
	if o.Console {
		register(all, table{"type": typeFunc()})
	}
	return all
}

// Impure reports whether the function gives a new result each time that it is called.
func Impure(name string) bool {
	name = strings.TrimPrefix(name, namespace)
	return name == "timestamp" || name == "uuid" || name == "bcrypt"
}

// ReadsFiles reports whether the function's result may depend on what is on disk.
func ReadsFiles(name string) bool {
	name = strings.TrimPrefix(name, namespace)
	return strings.HasPrefix(name, "file") || name == "templatefile" || name == "templatestring"
}

const namespace = "core::"

func register(all, more table) {
	for name, f := range more {
		all[name], all[namespace+name] = f, f
	}
}

// pure holds the functions that depend on nothing but their arguments.
var pure = sync.OnceValue(func() table {
	all := make(table, 300)
	register(all, structuralFunctions())
	for _, group := range []table{
		libraryFunctions(), stringFunctions(), encodingFunctions(), cryptoFunctions(), networkFunctions(), {"convert": convertFunc()},
	} {
		register(all, discreetly(group))
	}
	return all
})

// structuralFunctions never quote a value in an error, so they are spared the extra walk
// over their arguments, which are often large, that discreet would cost.
func structuralFunctions() table {
	return table{
		"alltrue":         collecting(searchBools(false)),
		"anytrue":         collecting(searchBools(true)),
		"can":             tryfunc.CanFunc,
		"chunklist":       collecting(stdlib.ChunklistFunc),
		"coalesce":        coalesceFunc(),
		"coalescelist":    stdlib.CoalesceListFunc,
		"compact":         collecting(stdlib.CompactFunc),
		"concat":          stdlib.ConcatFunc,
		"contains":        checked(stdlib.ContainsFunc, refuseNullValue),
		"distinct":        collecting(distinctFunc()),
		"element":         stdlib.ElementFunc,
		"ephemeralasnull": ephemeralAsNullFunc(),
		"flatten":         stdlib.FlattenFunc,
		"index":           indexFunc(),
		"issensitive":     isSensitiveFunc(),
		"join":            collecting(stdlib.JoinFunc),
		"jsonencode":      quickly(stdlib.JSONEncodeFunc, encodeJSON),
		"keys":            stdlib.KeysFunc,
		"length":          lengthFunc(),
		"lookup":          lookupFunc(),
		"matchkeys":       collecting(matchKeysFunc()),
		"merge":           stdlib.MergeFunc,
		"nonsensitive":    nonsensitiveFunc(),
		"one":             oneFunc(),
		"reverse":         stdlib.ReverseListFunc,
		"sensitive":       sensitiveFunc(),
		"setintersection": collecting(stdlib.SetIntersectionFunc),
		"setproduct":      setProductFunc(),
		"setsubtract":     collecting(stdlib.SetSubtractFunc),
		"setunion":        collecting(stdlib.SetUnionFunc),
		"slice":           stdlib.SliceFunc,
		"sort":            collecting(stdlib.SortFunc),
		"sum":             sumFunc(),
		"tobool":          toFunc(cty.Bool),
		"tolist":          toFunc(cty.List(cty.DynamicPseudoType)),
		"tomap":           toFunc(cty.Map(cty.DynamicPseudoType)),
		"tonumber":        toFunc(cty.Number),
		"toset":           toFunc(cty.Set(cty.DynamicPseudoType)),
		"tostring":        toFunc(cty.String),
		"transpose":       collecting(transposeFunc()),
		"try":             tryfunc.TryFunc,
		"values":          stdlib.ValuesFunc,
		"zipmap":          collecting(stdlib.ZipmapFunc),
	}
}

func libraryFunctions() table {
	return table{
		"abs":        stdlib.AbsoluteFunc,
		"ceil":       stdlib.CeilFunc,
		"chomp":      stdlib.ChompFunc,
		"csvdecode":  stdlib.CSVDecodeFunc,
		"floor":      stdlib.FloorFunc,
		"format":     checked(stdlib.FormatFunc, checkFormat),
		"formatdate": stdlib.FormatDateFunc,
		"formatlist": checked(stdlib.FormatListFunc, checkFormat),
		"indent":     checked(stdlib.IndentFunc, checkIndent),
		"jsondecode": checked(quickly(stdlib.JSONDecodeFunc, decodeJSON), checkJSON),
		"log":        stdlib.LogFunc,
		"lower":      stdlib.LowerFunc,
		"max":        stdlib.MaxFunc,
		"min":        stdlib.MinFunc,
		"parseint":   checked(stdlib.ParseIntFunc, checkParseInt),
		"pow":        stdlib.PowFunc,
		"range":      stdlib.RangeFunc,
		"regex":      stdlib.RegexFunc,
		"regexall":   stdlib.RegexAllFunc,
		"signum":     stdlib.SignumFunc,
		"split":      stdlib.SplitFunc,
		"strrev":     stdlib.ReverseFunc,
		"substr":     stdlib.SubstrFunc,
		"timeadd":    stdlib.TimeAddFunc,
		"title":      stdlib.TitleFunc,
		"trim":       stdlib.TrimFunc,
		"trimprefix": stdlib.TrimPrefixFunc,
		"trimspace":  stdlib.TrimSpaceFunc,
		"trimsuffix": stdlib.TrimSuffixFunc,
		"upper":      stdlib.UpperFunc,
		"yamldecode": checked(yaml.YAMLDecodeFunc, checkYAML),
		"yamlencode": yaml.YAMLEncodeFunc,
	}
}

func impureFunctions(o Options) table {
	clock := func(t time.Time) string { return t.UTC().Format(time.RFC3339) }
	return table{
		"timestamp":     unknownUnless(o.Now != nil, fromNothing(func() string { return clock(o.Now()) })),
		"plantimestamp": unknownUnless(!o.PlanTime.IsZero(), fromNothing(func() string { return clock(o.PlanTime) })),
		"uuid":          unknownUnless(o.UUID != nil, fromNothing(o.UUID)),
		"bcrypt":        unknownUnless(o.UUID != nil, like(crypto.BcryptFunc, cty.String, crypto.BcryptFunc.Call)),
	}
}

func fromNothing(result func() string) function.Function {
	return define(cty.String, func([]cty.Value) (cty.Value, error) { return cty.StringVal(result()), nil })
}

func unknownUnless(known bool, f function.Function) function.Function {
	if known {
		return f
	}
	return function.Unpredictable(f)
}
