package funcs

import (
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"

	"github.com/terrace-iac/terrace/internal/limit"
)

func stringFunctions() table {
	subject := str("str")
	subject.AllowUnknown = true
	return table{
		"basename":    fromString("path", infallible(filepath.Base)),
		"dirname":     fromString("path", infallible(filepath.Dir)),
		"endswith":    stringTest("suffix", strings.HasSuffix),
		"replace":     define(cty.String, replace, str("str"), str("substr"), str("replace")),
		"startswith":  define(cty.Bool, startsWith, subject, str("prefix")),
		"strcontains": stringTest("substr", strings.Contains),
		"timecmp":     define(cty.Number, compareTimes, str("timestamp_a"), str("timestamp_b")),
	}
}

func stringTest(name string, test func(s, part string) bool) function.Function {
	return define(cty.Bool, func(args []cty.Value) (cty.Value, error) {
		return cty.BoolVal(test(args[0].AsString(), args[1].AsString())), nil
	}, str("str"), str(name))
}

// startsWith can answer for an unknown string if enough of its beginning is known.
func startsWith(args []cty.Value) (cty.Value, error) {
	prefix := args[1].AsString()
	if args[0].IsKnown() {
		return cty.BoolVal(strings.HasPrefix(args[0].AsString(), prefix)), nil
	}
	if known := args[0].Range().StringPrefix(); len(known) >= len(prefix) {
		return cty.BoolVal(strings.HasPrefix(known, prefix)), nil
	}
	return cty.UnknownVal(cty.Bool), nil
}

func replace(args []cty.Value) (cty.Value, error) {
	s, old, with := args[0].AsString(), args[1].AsString(), args[2].AsString()
	if len(old) < 2 || old[0] != '/' || old[len(old)-1] != '/' {
		if strings.Count(s, old)*(len(with)-len(old)) > int(limit.Result) {
			return cty.NilVal, errTooLong
		}
		return cty.StringVal(strings.ReplaceAll(s, old, with)), nil
	}
	pattern, err := regexp.Compile(old[1 : len(old)-1])
	if err != nil {
		return cty.NilVal, function.NewArgError(1, err)
	}
	// The matches are counted only if a match at every byte would be too much.
	if most := int(limit.Result) / max(len(with), 1); len(s) > most && len(pattern.FindAllStringIndex(s, most+1)) > most {
		return cty.NilVal, errTooLong
	}
	return cty.StringVal(pattern.ReplaceAllString(s, with)), nil
}

func compareTimes(args []cty.Value) (cty.Value, error) {
	var times [2]time.Time
	for i, arg := range args {
		var err error
		if times[i], err = time.Parse(time.RFC3339, arg.AsString()); err != nil {
			return cty.NilVal, function.NewArgErrorf(i, "%q is not an RFC 3339 timestamp, such as 2006-01-02T15:04:05Z", arg.AsString())
		}
	}
	return cty.NumberIntVal(int64(times[0].Compare(times[1]))), nil
}
