package fleet

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/terrace-iac/terrace/internal/edit"
	"github.com/terrace-iac/terrace/internal/fleet/verdict"
)

// MovesFile is where proposed moves are written, beside a root's other files. A unit's files are laid
// over its module's, so it must not be a name that modules use.
const MovesFile = "terrace_moved.tf"

// writer rewrites the refs of the callers that pass.
type writer struct {
	pins
	at     map[*call]pin
	users  map[pin][]*call
	lost   map[*call]error  // why a call has no pin
	unread map[string]*root // by file: a root that uses it, and whose calls are not all known
}

// newWriter finds the pins of all calls, chosen or not, since any of them may share one.
func (f *Fleet) newWriter(roots []*root) *writer {
	w := &writer{pins{f, map[string]edit.File{}}, map[*call]pin{}, map[pin][]*call{}, map[*call]error{}, map[string]*root{}}
	var unpinned []*call
	for _, r := range roots {
		if r.partial {
			for _, path := range slices.Concat(r.includes, r.files) {
				w.unread[resolved(path)] = r
			}
		}
		for _, c := range r.calls {
			if at, err := w.of(c); err != nil {
				w.lost[c], unpinned = err, append(unpinned, c)
			} else {
				w.at[c], w.users[at] = at, append(w.users[at], c)
			}
		}
	}
	// A call with no pin of its own may still build its source from another's.
	for _, c := range unpinned {
		for _, local := range w.localsOf(c) {
			path := resolved(local.Filename)
			for at := range w.users {
				if at.path == path && local.ContainsOffset(at.start) {
					w.users[at] = append(w.users[at], c)
				}
			}
		}
	}
	return w
}

// write rewrites each caller whose verdict is at most worst: all of its calls or none.
func (w *writer) write(ctx context.Context, callers []*Caller, worst verdict.Verdict) {
	passing := map[*root]*Caller{}
	for _, c := range callers {
		if c.Verdict <= worst && (len(c.targets) > 0 || c.Moved) {
			passing[c.root] = c
		}
	}
	// Holding one caller back may hold back those that share a pin with it.
	for settled := false; !settled; {
		settled = true
		for _, c := range callers {
			if passing[c.root] == nil {
				continue
			}
			if c.Held = w.obstacle(c, passing); c.Held != "" {
				delete(passing, c.root)
				settled = false
			}
		}
	}
	edits, owners := map[string][]edit.Edit{}, map[string][]*Caller{}
	failed := map[string]error{}
	for _, c := range passing {
		// Moves go first: without the new ref they fail a plan, while the ref without them destroys.
		err := c.writeMoves()
		for call, to := range c.targets {
			at := w.at[call]
			all, _ := w.fleet.versions(ctx, call.source) // the target has come from them
			edits[at.path] = append(edits[at.path], edit.Edit{Start: at.start, End: at.end, Text: call.spelling(to, all)})
			owners[at.path], failed[at.path] = append(owners[at.path], c), cmp.Or(failed[at.path], err)
		}
		if c.Written = err == nil; err != nil {
			c.Held = err.Error()
		}
	}
	for _, path := range slices.Sorted(maps.Keys(edits)) {
		err := failed[path]
		if err == nil {
			err = w.files[path].Write(edits[path])
		}
		for _, c := range owners[path] {
			if err != nil {
				c.Written, c.Held = false, err.Error()
			}
		}
	}
}

// obstacle says why a caller cannot be rewritten, or returns "".
func (w *writer) obstacle(c *Caller, passing map[*root]*Caller) string {
	for _, call := range c.root.calls {
		to, upgraded := c.targets[call]
		if !upgraded {
			continue
		}
		if err := w.lost[call]; err != nil {
			return err.Error()
		}
		if r := w.unread[w.at[call].path]; r != nil {
			return fmt.Sprintf("the ref in %s may also serve %s, which does not parse", w.fleet.name(call.sourceAt.Filename), r.name)
		}
		for _, other := range w.users[w.at[call]] {
			if theirs := passing[other.root]; theirs == nil || theirs.targets[other] != to {
				return fmt.Sprintf("the ref in %s also serves %s, which is not being upgraded",
					w.fleet.name(call.sourceAt.Filename), strings.TrimSpace(other.root.name+" "+string(other.address)))
			}
		}
	}
	return ""
}

func (c *Caller) writeMoves() error {
	if !c.Moved {
		return nil
	}
	f, err := edit.Read(filepath.Join(c.root.dir, MovesFile))
	if err != nil {
		return err
	}
	text := ""
	for _, m := range c.Moves {
		text += fmt.Sprintf("\nmoved {\n  from = %s\n  to   = %s\n}\n", m.From, m.To)
	}
	if len(f.Text) == 0 {
		text = text[1:]
	}
	return f.Write([]edit.Edit{{Start: len(f.Text), End: len(f.Text), Text: strings.ReplaceAll(text, "\n", f.Newline())}})
}
