// Package diag builds hcl.Diagnostics, the form in which every problem travels to the user.
package diag

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/agext/levenshtein"
	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"
)

// Error is one error. at is the zero Range when no file is responsible.
func Error(at hcl.Range, summary, detail string) hcl.Diagnostics {
	return one(hcl.DiagError, at, summary, detail)
}

// Warning is one warning. at is the zero Range when no file is responsible.
func Warning(at hcl.Range, summary, detail string) hcl.Diagnostics {
	return one(hcl.DiagWarning, at, summary, detail)
}

// FromError reports err under the summary, or nothing if err is nil.
func FromError(summary string, err error) hcl.Diagnostics {
	if err == nil {
		return nil
	}
	return Error(hcl.Range{}, summary, err.Error())
}

func one(severity hcl.DiagnosticSeverity, at hcl.Range, summary, detail string) hcl.Diagnostics {
	d := &hcl.Diagnostic{Severity: severity, Summary: summary, Detail: detail}
	if at.Filename != "" {
		d.Subject = &at
	}
	return hcl.Diagnostics{d}
}

// About is a diagnostic's Extra when it concerns one object or one of its attributes.
type About struct {
	Address string   // shown as "with ADDRESS"
	Path    cty.Path // the attribute that a provider blamed, if any
	Checked string   // the variable, output, instance or check whose condition failed, if that is the problem
}

// Deprecation is a warning's Extra when a called module's variable or output is deprecated. It says where that module is.
type Deprecation uint8

// The places of a module.
const (
	InLocalModule Deprecation = iota
	InFetchedModule
)

// Suggest returns ` Did you mean "x"?` for the name nearest to given, or "" if none is close.
func Suggest(given string, names []string) string {
	best, least := "", 3
	for _, name := range names {
		if d := levenshtein.Distance(given, name, nil); d < least || d == least && best != "" && name < best {
			best, least = name, d
		}
	}
	if best == "" {
		return ""
	}
	return fmt.Sprintf(" Did you mean %q?", best)
}

// WithoutPath drops the absolute path from an error whose message names the file as the user does.
func WithoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
