package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/state"
	"github.com/terrace-iac/terrace/internal/view/text"
)

func stateListCommand() command {
	return command{
		name: "state list", alias: "state ls", args: "[ADDRESS...]", summary: "List the resource instances in the state",
		about:    "With addresses, it lists only those resources and modules.",
		example:  "terrace state list module.network",
		document: true,
		setup: func(f *flags) action {
			return onInstances(f, func(r *run, _ *state.State, objects []addr.Object) {
				var list strings.Builder
				for _, o := range objects {
					list.WriteString(o.ResourceInstance.String() + "\n")
				}
				r.print(list.String())
			})
		},
	}
}

func stateIdentitiesCommand() command {
	return command{
		name: "state identities", args: "[ADDRESS...]", summary: "Print the identity of each resource instance that has one",
		example:  "terrace state identities -json module.network",
		document: true,
		setup: func(f *flags) action {
			asJSON := f.onlyJSON()
			return onInstances(f, func(r *run, s *state.State, objects []addr.Object) {
				identities := map[string]json.RawMessage{}
				for _, o := range objects {
					if identity := s.Objects[o].Identity; len(identity) > 0 {
						identities[o.ResourceInstance.String()] = identity
					}
				}
				if asJSON() {
					r.printJSON(text.JSON(identities, "  "))
				}
			})
		},
	}
}

// onInstances makes an action that shows one object of each stored instance that the arguments and -id pick.
func onInstances(f *flags, show func(*run, *state.State, []addr.Object)) action {
	f.variables()
	f.stateFile()
	id := f.String("id", "", "Keep to the instances with this `ID`.")
	return func(ctx context.Context, r *run, args []string) {
		targets, diags := parseTargets(r, "resource", args, nil)
		if !r.ok(diags) {
			return
		}
		w := r.open(ctx)
		if w == nil {
			return
		}
		s, diags := w.ReadState(ctx)
		if !r.ok(diags) || !r.requireStored(s) {
			return
		}
		objects := slices.CompactFunc(s.Addresses(), func(a, b addr.Object) bool { return a.ResourceInstance == b.ResourceInstance })
		if len(targets) > 0 {
			objects = r.inOrderOf(targets, objects)
		}
		if r.status == 0 {
			show(r, s, slices.DeleteFunc(objects, func(o addr.Object) bool { return *id != "" && storedID(s.Objects[o]) != *id }))
		}
	}
}

// inOrderOf lists the objects of each target in turn, as the peers do. A target with none fails the command.
func (r *run) inOrderOf(targets []addr.Target, objects []addr.Object) (picked []addr.Object) {
	for _, t := range targets {
		own := slices.DeleteFunc(slices.Clone(objects), func(o addr.Object) bool { return !t.Contains(o.ResourceInstance) })
		if picked = append(picked, own...); len(own) == 0 {
			r.fail("Unknown address", fmt.Sprintf("The state holds nothing at %s. To see what it holds, run: terrace state list", t))
		}
	}
	return picked
}

func storedID(o *state.Object) string {
	attributes := struct {
		ID string `json:"id"`
	}{o.Flat["id"]}
	_ = json.Unmarshal(o.Attributes, &attributes) // an id that is missing or not a string matches nothing
	return attributes.ID
}

// requireStored fails the command if there is no state.
func (r *run) requireStored(s *state.State) bool {
	if !isStored(s) {
		r.fail("No state file was found", "Nothing has been applied in this workspace. Go to the root module's folder, or name a file with -state.")
	}
	return isStored(s)
}
