package funcs

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"

	"github.com/terrace-iac/terrace/internal/limit"
)

// Limits on the functions that can make something huge out of something small.
const (
	maxWidth        = 1_000_000
	maxCombinations = 1_000_000
)

var errTooLong = fmt.Errorf("the result would be longer than the limit of %d MiB", limit.Result>>20)

// checked calls f unless check, which sees the arguments without their outer marks, objects.
func checked(f function.Function, check func(args []cty.Value) error) function.Function {
	return around(f, raw, func(args []cty.Value) (cty.Value, error) {
		plain := make([]cty.Value, len(args))
		for i, arg := range args {
			plain[i], _ = arg.Unmark()
		}
		if err := check(plain); err != nil {
			return cty.NilVal, err
		}
		return f.Call(args)
	})
}

func present(v cty.Value) bool { return v.IsKnown() && !v.IsNull() }

func checkIndent(args []cty.Value) error {
	if !present(args[0]) || !present(args[1]) {
		return nil
	}
	spaces, _ := args[0].AsBigFloat().Float64()
	if spaces < 0 {
		return function.NewArgErrorf(0, "the number of spaces must not be negative")
	}
	if spaces*float64(1+strings.Count(args[1].AsString(), "\n")) > float64(limit.Result) {
		return function.NewArgError(0, errTooLong)
	}
	return nil
}

// formatVerb finds a verb's width, precision, argument number and letter.
var formatVerb = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`%%|%[-+# 0]*(\d*)(?:\.(\d*))?(?:\[(\d+)\])?(.?)`)
})

func checkFormat(args []cty.Value) error {
	huge := func(v cty.Value) bool {
		return limit.HugeNumber(v, cty.Number) || limit.HugeNumber(v, cty.List(cty.Number))
	}
	if !present(args[0]) || !strings.ContainsAny(args[0].AsString(), "123456789") && !slices.ContainsFunc(args[1:], huge) {
		return nil
	}
	at := 0
	for _, verb := range formatVerb().FindAllStringSubmatch(args[0].AsString(), -1) {
		if verb[0] == "%%" {
			continue
		}
		for _, digits := range verb[1:3] {
			// Atoi gives 0 for no digits, and the largest int for too many.
			if size, _ := strconv.Atoi(digits); size > maxWidth {
				return function.NewArgErrorf(0, "a width or precision may be at most %d", maxWidth)
			}
		}
		given, _ := strconv.Atoi(verb[3])
		if at = cmp.Or(given, at+1); 0 < at && at < len(args) && strings.ContainsAny(verb[4], "bdoxXeEfgG") && huge(args[at]) {
			return function.NewArgError(at, limit.ErrExponent)
		}
	}
	return nil
}

func checkParseInt(args []cty.Value) error {
	if present(args[0]) && args[0].Type() == cty.String && len(args[0].AsString()) > limit.Digits {
		return function.NewArgError(0, limit.ErrExponent)
	}
	return nil
}

func checkProduct(args []cty.Value) error {
	combinations := 1.0
	for _, arg := range args {
		if present(arg) && isSequence(arg.Type()) {
			combinations *= float64(arg.LengthInt())
		}
	}
	if combinations > maxCombinations {
		return fmt.Errorf("the result would have %.0f combinations, and the limit is %d", combinations, maxCombinations)
	}
	return nil
}
