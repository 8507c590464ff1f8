package contract

import (
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/fleet/semver"
	"github.com/terrace-iac/terrace/internal/syntax"
)

// block is a managed resource or a module call.
type block struct {
	config.Repeat
	kind string
	// opaque is set unless it is a local module, whose own blocks are listed.
	opaque bool
}

// move is a moved block, with the addresses of its two blocks from the top of the module.
type move struct {
	from, to string
	keyed    bool // it names an instance
}

// layout lists a module's blocks by address, and its moves by how they are written.
func layout(tree *config.Tree) (blocks map[string]block, moves map[string]*move) {
	blocks, moves = map[string]block{}, map[string]*move{}
	for t := range tree.All() {
		prefix := strings.TrimPrefix(string(t.Path)+".", ".")
		for at, r := range t.Module.Resources {
			if at.Mode == addr.Managed {
				blocks[prefix+at.String()] = block{r.Repeat, "resource", true}
			}
		}
		for name, call := range t.Module.Calls {
			blocks[prefix+"module."+name] = block{call.Repeat, "module", t.Children[name] == nil}
		}
		for _, m := range t.Module.Moved {
			from, to := withoutKeys(m.From), withoutKeys(m.To)
			moves[prefix+m.From.String()+" to "+prefix+m.To.String()] = &move{prefix + from, prefix + to, from != m.From.String() || to != m.To.String()}
		}
	}
	return blocks, moves
}

func withoutKeys(t addr.Target) string {
	bare := addr.Target{Resource: t.Resource}
	for _, step := range t.Steps {
		bare.Steps = append(bare.Steps, addr.Step{Call: step.Call})
	}
	return bare.String()
}

func (d *differ) addresses() {
	before, oldMoves := layout(d.from.Tree)
	after, moves := layout(d.to.Tree)
	leaving := map[string][]*move{}
	for _, name := range slices.Sorted(maps.Keys(moves)) {
		leaving[moves[name].from] = append(leaving[moves[name].from], moves[name])
	}
	reached := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(before)) {
		was, say := before[name], d.about(before[name].kind, name)
		now, keyed := follow(name, leaving, func(at string) bool { return after[at].kind != "" })
		is, found := after[now]
		reached[now] = true
		switch {
		case !found && was.opaque:
			say(semver.Major, "removed, or renamed with no moved block")
		case found && !keyed && keys(was.Repeat) != keys(is.Repeat):
			rekeyed(was, is, now != name, say)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(after)) {
		if !reached[name] && after[name].opaque {
			d.about(after[name].kind, name)(semver.Minor, "added")
		}
	}
	compare(d, "moved", oldMoves, moves, func(was, _ *move, say note) {
		if was == nil {
			say(semver.Minor, "added")
		}
	})
}

// follow takes an address through the moves of it, or of a call above it, until it is declared.
// keyed is set if a move says which instances of it go where.
func follow(at string, leaving map[string][]*move, declared func(string) bool) (now string, keyed bool) {
	for range len(leaving) + 1 { // moves may form a loop
		keyed = keyed || slices.ContainsFunc(leaving[at], func(m *move) bool { return m.keyed })
		if declared(at) {
			break
		}
		for end := len(at); end > 0; end = strings.LastIndex(at[:end], ".") {
			if i := slices.IndexFunc(leaving[at[:end]], func(m *move) bool { return m.from != m.to }); i >= 0 {
				at = leaving[at[:end]][i].to + at[end:]
				break
			}
		}
	}
	return at, keyed
}

func keys(r config.Repeat) string {
	switch {
	case r.Count != nil:
		return "count"
	case r.ForEach != nil:
		return "for_each"
	}
	return "one instance"
}

// rekeyed judges a change of repetition. Between no key and [0] the move is implied, unless the
// block was renamed too. Terraform implies none for a module call, but cannot read one with enabled.
func rekeyed(was, is block, renamed bool, say note) {
	change := "changed from " + keys(was.Repeat) + " to " + keys(is.Repeat)
	onTerraform := was.kind == "module" && was.Enabled == nil && is.Enabled == nil
	if renamed || onTerraform || was.ForEach != nil || is.ForEach != nil || was.Count != nil && !atMostOne(was.Count) {
		say(semver.Major, change+" with no moved block for its instances")
	} else {
		say(semver.Patch, change+"; the move is implied")
	}
}

func atMostOne(count hcl.Expression) bool {
	native, _ := config.Native(count) // it has been decoded
	condition, _ := syntax.Switch(native)
	return condition != nil || syntax.IsNumber(native, 1)
}
