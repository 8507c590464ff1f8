package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/funcs"
	"github.com/terrace-iac/terrace/internal/install"
	"github.com/terrace-iac/terrace/internal/schema"
	"github.com/terrace-iac/terrace/internal/state"
	"github.com/terrace-iac/terrace/internal/view"
	"github.com/terrace-iac/terrace/internal/view/export"
	"github.com/terrace-iac/terrace/internal/workdir"
)

// onConfiguration makes an action that runs once the configuration and its tests are loaded.
func onConfiguration(f *flags, act func(ctx context.Context, r *run, w *workdir.Workdir, loaded *config.Loaded, args []string)) action {
	f.variables()
	f.testDirectory()
	return func(ctx context.Context, r *run, args []string) {
		if w := r.open(ctx); w != nil && r.ok(w.RequireFiles(ctx)) {
			if loaded, diags := w.Load(ctx); r.ok(diags) {
				act(ctx, r, w, loaded, args)
			}
		}
	}
}

// stateIfAny lets a command that is about providers work after init -backend=false.
func (r *run) stateIfAny(ctx context.Context, w *workdir.Workdir) *state.State {
	s, diags := w.ReadState(ctx)
	for _, d := range diags {
		r.ok(diag.Warning(hcl.Range{}, "The providers in the state may be left out", d.Summary+". "+d.Detail))
	}
	return cmp.Or(s, state.New())
}

func providersCommand() command {
	return command{
		name: "providers", summary: "Show which providers each module and the state need",
		example: "terrace providers", document: true,
		setup: func(f *flags) action {
			return onConfiguration(f, func(ctx context.Context, r *run, w *workdir.Workdir, loaded *config.Loaded, _ []string) {
				r.print(view.Providers(loaded, r.stateIfAny(ctx, w)))
			})
		},
	}
}

func (f *flags) platforms(into *[]string) {
	f.list(into, "platform", "Cover an `OS_ARCH`, such as linux_amd64, in place of this machine's.")
}

func providersLockCommand() command {
	return command{
		name: "providers lock", args: "[PROVIDER...]", summary: "Record the providers' checksums for several platforms",
		about:   "It goes to each provider's own registry unless a mirror is named, whatever the CLI configuration says.",
		example: "terrace providers lock -platform=linux_amd64 -platform=darwin_arm64",
		setup: func(f *flags) action {
			var o install.LockOptions
			f.platforms(&o.Platforms)
			f.StringVar(&o.FSMirror, "fs-mirror", "", "Take the packages from the mirror in a `DIR`.")
			f.StringVar(&o.NetMirror, "net-mirror", "", "Take the packages from the mirror at a `URL`.")
			f.ignored("enable-plugin-cache")
			return onConfiguration(f, func(ctx context.Context, r *run, w *workdir.Workdir, loaded *config.Loaded, args []string) {
				for _, arg := range args {
					p, err := addr.ParseProvider(arg)
					if !r.check("Invalid provider "+arg, err) {
						return
					}
					o.Only = append(o.Only, p)
				}
				if o.FSMirror = w.Path(o.FSMirror); r.ok(w.Install.LockProviders(ctx, install.NeedsOf(loaded.WithTests(), nil), o)) {
					r.view.Message("\nSuccess! The lock file has the checksums. Commit .terraform.lock.hcl if it has changed.")
				}
			})
		},
	}
}

func providersMirrorCommand() command {
	return command{
		name: "providers mirror", args: "DIR", summary: "Download the providers into a mirror",
		about:   "The folder serves as a filesystem mirror and, behind a web server, as a network mirror. What it has is kept.",
		example: "terrace providers mirror -platform=linux_amd64 /srv/providers",
		setup: func(f *flags) action {
			var platforms []string
			f.platforms(&platforms)
			f.BoolFunc("lock-file", "", func(value string) error {
				if on, _ := strconv.ParseBool(value); !on {
					return errors.New("terrace always mirrors the versions in the lock file")
				}
				return nil
			})
			return onConfiguration(f, func(ctx context.Context, r *run, w *workdir.Workdir, loaded *config.Loaded, args []string) {
				r.ok(w.Install.MirrorProviders(ctx, install.NeedsOf(loaded.WithTests(), nil), r.path(args[0]), platforms))
			})
		},
	}
}

// onlyJSON declares the -json of a command that has no other form. The function reports whether it was given.
func (f *flags) onlyJSON() func() bool {
	given := f.Bool("json", false, "Print JSON. This is required.")
	return func() bool {
		if !*given {
			f.run.fail("The -json flag is required", "Run: "+f.run.spell(append(strings.Fields(f.run.command.name), "-json")...))
		}
		return *given
	}
}

func providersSchemaCommand() command {
	return command{
		name: "providers schema", summary: "Print the schemas of the providers in use",
		example: "terrace providers schema -json", document: true,
		setup: func(f *flags) action {
			f.variables()
			asJSON := f.onlyJSON()
			return func(ctx context.Context, r *run, _ []string) {
				if asJSON() {
					runProvidersSchema(ctx, r)
				}
			}
		},
	}
}

func runProvidersSchema(ctx context.Context, r *run) {
	w := r.open(ctx)
	if w == nil {
		return
	}
	loaded, diags := w.Load(ctx)
	if !r.ok(diags) {
		return
	}
	needs := install.NeedsOf(loaded.Tree, r.stateIfAny(ctx, w))
	schemas, diags := w.Schemas(ctx, needs)
	if !r.ok(diags) {
		return
	}
	all := map[addr.Provider]schema.Provider{}
	for p, need := range needs {
		p.Host = cmp.Or(need.Host, p.Host) // as plans and states spell it
		all[p] = schemas(p)
	}
	if slices.ContainsFunc(slices.Collect(loaded.Tree.All()), func(t *config.Tree) bool { return t.Module.UsesBuiltin() }) {
		all[addr.Builtin] = schemas(addr.Builtin)
	}
	r.printJSON(export.Schemas(all))
}

func metadataFunctionsCommand() command {
	return command{
		name: "metadata functions", summary: "Print the signatures of the built-in functions",
		example: "terrace metadata functions -json", document: true,
		setup: func(f *flags) action {
			asJSON := f.onlyJSON()
			return func(_ context.Context, r *run, _ []string) {
				if asJSON() {
					r.printJSON(export.Functions(funcs.Table(funcs.Options{Dir: r.options.Dir, Env: r.Env})))
				}
			}
		},
	}
}
