package stack

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/stack/stage"
	"github.com/terrace-iac/terrace/internal/stack/unit"
)

// Generate generates every explicit stack under the working directory.
func (s *Stack) Generate(ctx context.Context) (generated []stage.Generated, diags hcl.Diagnostics) {
	found, _ := s.discover(ctx, s.Dir) // Select gives the warnings
	var members []string
	for _, u := range found {
		// A stack generates those inside it.
		if !u.IsStack || slices.ContainsFunc(members, func(dir string) bool { return within(dir, u.Dir) }) {
			continue
		}
		units, more := s.Stager.GenerateStack(ctx, s.Loader, u.Path, s.Env)
		generated, diags = append(generated, units...), append(diags, more...)
		members = append(members, filepath.Join(u.Dir, unit.StackDirName))
		if stack, _ := s.Loader.Stack(ctx, u.Path); stack != nil {
			for _, m := range stack.Members {
				members = append(members, m.Dir)
			}
		}
	}
	return generated, diags
}

// StackOutputs is the stored outputs of the generated units, as objects nested by the names of their
// blocks. With a path such as db.endpoint, it has only that, and reads no other unit.
func (s *Stack) StackOutputs(ctx context.Context, path string) (cty.Value, hcl.Diagnostics) {
	generated, diags := s.Generate(ctx)
	steps := strings.FieldsFunc(path, func(r rune) bool { return r == '.' })
	var units []*Unit
	generated = slices.DeleteFunc(generated, func(g stage.Generated) bool {
		n := min(len(steps), len(g.Names))
		return !slices.Equal(steps[:n], g.Names[:n]) || s.Loader.ConfigPath(g.Dir) == ""
	})
	for _, g := range generated {
		units = append(units, s.unit(s.Loader.ConfigPath(g.Dir)))
	}
	_, more := s.newOrder(ctx, units)
	if diags = append(diags, more...); diags.HasErrors() {
		return cty.NilVal, diags
	}
	all := cty.EmptyObjectVal
	for i, u := range units {
		if u.outline.Exclude.Applies("output") {
			continue
		}
		console := s.Host.Open(s, u)
		known, more := s.read(ctx, u, console)
		if console.Close(); more.HasErrors() {
			return cty.NilVal, append(diags, more...)
		}
		all = with(all, generated[i].Names, known.value())
	}
	v := all
	for _, step := range steps {
		if !v.Type().IsObjectType() || !v.Type().HasAttribute(step) {
			return cty.NilVal, append(diags, diag.Error(hcl.Range{}, fmt.Sprintf("Output %q not found", path),
				fmt.Sprintf("The stack has no unit or applied output %q there. To see them all, run: terrace stack output", step))...)
		}
		v = v.GetAttr(step)
	}
	return with(cty.EmptyObjectVal, steps, v), diags
}

// with returns the object with v at the path.
func with(object cty.Value, path []string, v cty.Value) cty.Value {
	if len(path) == 0 {
		return v
	}
	members := map[string]cty.Value{path[0]: cty.EmptyObjectVal}
	maps.Copy(members, object.AsValueMap())
	members[path[0]] = with(members[path[0]], path[1:], v)
	return cty.ObjectVal(members)
}
