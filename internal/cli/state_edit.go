package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/backend"
	"github.com/terrace-iac/terrace/internal/refactor"
	"github.com/terrace-iac/terrace/internal/state"
	"github.com/terrace-iac/terrace/internal/workdir"
)

// editing declares what every command that rewrites the state takes.
func (f *flags) editing() {
	f.variables()
	f.locking()
	f.ignored("ignore-remote-version")
}

// surgery declares the flags of a state command that saves through run.lockForSurgery.
func (f *flags) surgery() {
	f.editing()
	f.stateFile()
	f.StringVar(&f.run.options.Backup, "backup", "", "Keep the previous local state in a `FILE`, or nowhere if it is -. The default has the time in its name.")
}

// storeOrFile is the file that -state names, whatever the backend, so that a pulled state can be
// worked on. Without the flag it is the workspace's state. It is nil after an error.
func (r *run) storeOrFile(ctx context.Context, w *workdir.Workdir) backend.Store {
	if w.State != "" {
		return backend.NewFile(w.Path(w.State))
	}
	store, diags := w.Store(ctx)
	if !r.ok(diags) {
		return nil
	}
	return store
}

// lockForSurgery locks a state. A local one gets a backup that no later command overwrites.
func (r *run) lockForSurgery(ctx context.Context, w *workdir.Workdir, store backend.Store, backup string) *state.Session {
	if _, local := store.(*backend.File); local && backup == "" {
		for stamp := time.Now().Unix(); backup == "" || exists(backup); stamp++ {
			backup = fmt.Sprintf("%s.%d.backup", store.Location(), stamp)
		}
	}
	w.Backup = backup
	session, diags := w.LockStore(ctx, store, strings.ReplaceAll(r.command.name, " ", "-"))
	r.ok(diags)
	return session
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// surgery is a stored state that is locked for a change by hand.
type surgery struct {
	*state.Session
	workdir *workdir.Workdir
	store   backend.Store
}

// openForSurgery returns nil after an error.
func (r *run) openForSurgery(ctx context.Context) *surgery {
	s := &surgery{workdir: r.open(ctx)}
	if s.workdir == nil {
		return nil
	}
	if s.store = r.storeOrFile(ctx, s.workdir); s.store == nil {
		return nil
	}
	if s.Session = r.lockForSurgery(ctx, s.workdir, s.store, r.options.Backup); s.Session == nil || !r.requireStored(s.State()) {
		return nil
	}
	return s
}

func (r *run) save(session *state.Session, next *state.State) bool {
	return r.check("Cannot save the state", session.Save(next))
}

// stateMover is the state mv command.
type stateMover struct {
	dry            bool
	out, backupOut string
}

func stateMvCommand() command {
	return command{
		name: "state mv", alias: "state move", args: "SOURCE DESTINATION", summary: "Give an instance, resource or module another address in the state",
		about:   "No real object is touched. A moved block does the same as part of a plan, where others can review it.",
		example: "terrace state mv aws_instance.web module.app.aws_instance.web",
		setup: func(f *flags) action {
			c := &stateMover{}
			f.surgery()
			f.BoolVar(&c.dry, "dry-run", false, "Only say what would move.")
			f.StringVar(&c.out, "state-out", "", "Move into the state in a `FILE`, which need not exist yet.")
			f.StringVar(&c.backupOut, "backup-out", "", "As -backup, a `FILE` for the previous -state-out.")
			return c.run
		},
	}
}

func (c *stateMover) run(ctx context.Context, r *run, args []string) {
	targets, diags := parseTargets(r, "resource", args, nil)
	if !r.ok(diags) {
		return
	}
	source := r.openForSurgery(ctx)
	if source == nil {
		return
	}
	dest, from := source.Session, source.State()
	to := from
	if c.out != "" && !sameFile(r.path(c.out), source.store.Location()) {
		if dest = r.lockForSurgery(ctx, source.workdir, backend.NewFile(r.path(c.out)), c.backupOut); dest == nil {
			return
		}
		to = dest.State()
	}
	moved, err := refactor.MoveState(from, to, targets[0], targets[1])
	if !r.check("Cannot move "+targets[0].String(), err) {
		return
	}
	// The destination goes first, so that a failure leaves the objects in both states and not in neither.
	verb := "Would move"
	if !c.dry {
		if verb = "Move"; !r.save(dest, to) || to != from && !r.save(source.Session, from) {
			return
		}
	}
	for _, m := range moved {
		r.view.Message(fmt.Sprintf("%s %q to %q", verb, m.From, m.To))
	}
	if !c.dry {
		r.view.Message(fmt.Sprintf("Successfully moved %d object(s).", len(moved)))
	}
}

func sameFile(a, b string) bool {
	x, _ := os.Stat(a)
	y, _ := os.Stat(b)
	return os.SameFile(x, y)
}

func stateRmCommand() command {
	return command{
		name: "state rm", alias: "state remove", args: "ADDRESS...", summary: "Forget instances, resources or modules, without destroying them",
		about:   "A removed block does the same as part of a plan, where others can review it.",
		example: "terrace state rm -dry-run module.legacy",
		setup: func(f *flags) action {
			f.surgery()
			dry := f.Bool("dry-run", false, "Only say what would be forgotten.")
			return func(ctx context.Context, r *run, args []string) { runStateRm(ctx, r, args, *dry) }
		},
	}
}

func runStateRm(ctx context.Context, r *run, args []string, dry bool) {
	targets, diags := parseTargets(r, "resource", args, nil)
	if !r.ok(diags) {
		return
	}
	session := r.openForSurgery(ctx)
	if session == nil {
		return
	}
	s, verb := session.State(), "Would remove "
	removed, err := refactor.RemoveState(s, targets)
	if dry && len(removed) == 0 {
		r.view.Message("Would have removed nothing.")
		return
	}
	if !r.check("Invalid target address", err) {
		return
	}
	if !dry {
		if verb = "Removed "; !r.save(session.Session, s) {
			return
		}
	}
	for _, instance := range removed {
		r.view.Message(verb + instance.String())
	}
	if !dry {
		r.view.Message(fmt.Sprintf("Successfully removed %d resource instance(s).", len(removed)))
	}
}

func stateReplaceProviderCommand() command {
	return command{
		name: "state replace-provider", args: "FROM TO", summary: "Hand the objects of one provider to another",
		about:   "Use it when a provider moves to a fork or to another registry.",
		example: "terrace state replace-provider hashicorp/aws registry.example.com/acme/aws",
		setup: func(f *flags) action {
			f.surgery()
			approved := f.Bool("auto-approve", false, "Do not ask first.")
			return func(ctx context.Context, r *run, args []string) { runReplaceProvider(ctx, r, args, *approved) }
		},
	}
}

func runReplaceProvider(ctx context.Context, r *run, args []string, approved bool) {
	from, fromErr := addr.ParseProvider(args[0])
	to, toErr := addr.ParseProvider(args[1])
	if !r.check("Invalid provider "+args[0], fromErr) || !r.check("Invalid provider "+args[1], toErr) {
		return
	}
	session := r.openForSurgery(ctx)
	if session == nil {
		return
	}
	s, seen := session.State(), map[addr.ResourceInstance]bool{}
	var list strings.Builder
	for _, at := range s.Addresses() {
		if o := *s.Objects[at]; o.Provider.Provider.Canonical() == from.Canonical() {
			o.Provider.Provider = to
			if s.Objects[at] = &o; !seen[at.Whole()] {
				seen[at.Whole()] = true
				list.WriteString("  " + at.Whole().String() + "\n")
			}
		}
	}
	if len(seen) == 0 {
		r.view.Message("No matching resources found.")
		return
	}
	r.view.Message(fmt.Sprintf("%s will perform the following actions:\n\n  ~ Updating provider:\n    - %s\n    + %s\n\nChanging %d resources:\n\n%s",
		r.product(), from, to, len(seen), &list))
	if (approved || r.consent(ctx, "Do you want to make these changes?", "-auto-approve")) && r.save(session.Session, s) {
		r.view.Message(fmt.Sprintf("Successfully replaced provider for %d resources.", len(seen)))
	}
}

// consent asks for a yes, and fails the command without one. skip is the flag that spares the question.
func (r *run) consent(ctx context.Context, question, skip string) (yes bool) {
	if r.canAsk() {
		yes, _ = r.confirm(ctx, question, "  Only 'yes' will be accepted to continue.")
	}
	if !yes {
		r.fail("Cancelled", "Nothing was changed. To go ahead without being asked, add "+skip+".")
	}
	return yes
}
