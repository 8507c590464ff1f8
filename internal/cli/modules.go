package cli

import (
	"context"
	"slices"

	"github.com/terrace-iac/terrace/internal/fleet"
	"github.com/terrace-iac/terrace/internal/fleet/enabled"
	"github.com/terrace-iac/terrace/internal/view/modules"
	"github.com/terrace-iac/terrace/internal/view/text"
)

// fleetRun is a modules command being carried out.
type fleetRun struct {
	*run
	*fleet.Fleet
	sheet modules.Sheet
	json  bool
}

// fleetAction declares the formats that every modules command has, and opens the fleet for work.
func fleetAction(f *flags, work func(ctx context.Context, r *fleetRun, args []string)) action {
	m := &fleetRun{}
	f.BoolVar(&m.json, "json", false, "Print JSON.")
	f.BoolVar(&m.sheet.Markdown, "markdown", false, "Print Markdown, for a pull request.")
	return func(ctx context.Context, r *run, args []string) {
		if m.json && m.sheet.Markdown {
			r.fail("Incompatible flags", "Give -json or -markdown, not both.")
			return
		}
		opened, diags := fleet.Open(r.options.Dir, r.Env, r.shared)
		if m.run, m.Fleet, m.sheet.Color = r, opened, text.Color(r.look.Color); r.ok(diags) {
			work(ctx, m, args)
		}
	}
}

// present prints a result as JSON, or as draw lays it out.
func present[T any](r *fleetRun, result T, draw func(T)) {
	if r.json {
		r.printJSON(text.JSON(result, "  "))
		return
	}
	draw(result)
	r.print(r.sheet.String())
}

func (f *flags) roots(filter *fleet.Filter) {
	f.list(&filter.Include, "filter", "Keep to the roots in or below a `PATTERN`, such as prod/*.")
	f.list(&filter.Exclude, "exclude", "Leave out the roots in or below a `PATTERN`.")
}

func modulesListCommand() command {
	return command{
		name: "modules list", summary: "List every module call below this folder, with its version and the latest",
		about:    "It reads module blocks and Terragrunt sources, and needs no init. A problem with one root or repository is shown in its row.",
		example:  "terrace modules list -filter=prod",
		document: true,
		setup: func(f *flags) action {
			var filter fleet.Filter
			f.roots(&filter)
			return fleetAction(f, func(ctx context.Context, r *fleetRun, _ []string) {
				if calls, err := r.List(ctx, filter); r.check("Cannot list the modules", err) {
					present(r, calls, r.sheet.List)
				}
			})
		},
	}
}

func modulesDiffCommand() command {
	return command{
		name: "modules diff", args: "SOURCE A B", summary: "Show what changed in a module's interface between two versions",
		about:    "SOURCE is a git or registry address, or a folder in a git checkout.",
		example:  "terrace modules diff git::https://example.com/modules.git//postgres 1.6.2 1.10.0",
		document: true,
		setup: func(f *flags) action {
			return fleetAction(f, func(ctx context.Context, r *fleetRun, args []string) {
				if d, err := r.Diff(ctx, args[0], args[1], args[2]); r.check("Cannot compare the versions", err) {
					present(r, d, r.sheet.Diff)
				}
			})
		},
	}
}

func modulesReleaseCommand() command {
	return command{
		name: "modules release", summary: "Work out the next version of a repository of modules",
		about:    "It compares each module's interface at HEAD with the last release. It never pushes.",
		example:  "terrace modules release -write",
		document: true,
		setup: func(f *flags) action {
			write := f.Bool("write", false, "Make the annotated tag.")
			version := f.String("version", "", "Use this `VERSION`, unless it is too small for the change.")
			return fleetAction(f, func(ctx context.Context, r *fleetRun, _ []string) {
				if release, err := r.Release(ctx, *version, *write); r.check("Cannot release", err) {
					present(r, release, r.sheet.Release)
				}
			})
		},
	}
}

func modulesRefactorCommand() command {
	return command{
		name: "modules refactor enabled", args: "[DIR...]", summary: "Turn count = CONDITION ? 1 : 0 into lifecycle { enabled }",
		about:    "It mends the [0] references, and lists the blocks that it leaves alone. The next plan has only moves.",
		example:  "terrace modules refactor enabled -write=false postgres",
		document: true,
		setup: func(f *flags) action {
			write := f.Bool("write", true, "Rewrite the files. With -write=false, only list the blocks.")
			return fleetAction(f, func(ctx context.Context, r *fleetRun, args []string) {
				blocks, err := r.RefactorEnabled(ctx, args, *write)
				if !r.check("Cannot refactor", err) {
					return
				}
				present(r, blocks, func(all []enabled.Block) { r.sheet.Enabled(all, *write) })
				if slices.ContainsFunc(blocks, func(b enabled.Block) bool { return b.Error != "" }) {
					r.status = statusFailed
				}
			})
		},
	}
}
