package cli

import (
	"context"

	"github.com/terrace-iac/terrace/internal/view/report"
)

func validateCommand() command {
	return command{
		name: "validate", args: "[DIR]", summary: "Check the configuration",
		about:   "It needs the modules and providers to be installed, but no state, credentials or variable values.",
		example: "terrace init -backend=false && terrace validate",
		setup: func(f *flags) action {
			f.variables()
			f.warnings()
			f.testDirectory()
			noTests := f.Bool("no-tests", false, "Leave the test files unchecked.")
			asJSON := f.Bool("json", false, "Print the result as one JSON document.")
			return func(ctx context.Context, r *run, args []string) {
				if r.options.StrictTests = true; *noTests {
					r.options.TestDir = ""
				}
				if len(args) == 0 || r.chdir(args[0]) {
					runValidate(ctx, r, *asJSON)
				}
			}
		},
	}
}

func runValidate(ctx context.Context, r *run, asJSON bool) {
	w := r.open(ctx)
	if w == nil {
		return
	}
	switch diags := r.wanted(w.Validate(ctx)); {
	case asJSON:
		if r.printJSON(report.Validation(diags, w.Sources())); diags.HasErrors() {
			r.status = statusFailed
		}
	case !r.ok(diags):
	case len(diags) > 0:
		r.view.Message("Success! The configuration is valid, but there are warnings above.")
	default:
		r.view.Message("Success! The configuration is valid.")
	}
}
