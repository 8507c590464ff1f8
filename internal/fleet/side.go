package fleet

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/install/link"
	"github.com/terrace-iac/terrace/internal/install/lockfile"
	"github.com/terrace-iac/terrace/internal/install/source"
	"github.com/terrace-iac/terrace/internal/workdir"
)

// side is a caller's configuration at the old version or at the new.
type side struct {
	options      workdir.Options // where it is planned
	stateOptions workdir.Options // where its state is found
	tree         *config.Tree
	files        map[string]*hcl.File
	variables    map[string]config.Input
	settings     []string // its providerFiles, once it has an engine

	mu      sync.Mutex // guards overlay while it loads
	overlay overlay
}

func (t *trial) load(ctx context.Context, upgraded bool) (*side, hcl.Diagnostics) {
	s := &side{overlay: overlay{}, options: workdir.Options{Dir: resolved(t.root.dir), Cwd: t.root.dir, Env: t.env}}
	s.stateOptions = s.options
	targets := map[addr.Module]string{}
	if upgraded {
		for c, to := range t.targets {
			targets[c.address] = to
		}
	} else {
		maps.Copy(s.overlay, t.earlier)
	}
	if t.root.unit != "" {
		if diags := t.stageSide(ctx, s, targets[""]); diags.HasErrors() {
			return nil, diags
		}
	}
	if diags := t.enterWorkspace(s); diags.HasErrors() {
		return nil, diags
	}
	w, diags := t.shared.Open(s.options)
	if diags.HasErrors() {
		return nil, diags
	}
	defer w.Close()
	s.options.DataDir = w.DataDir
	w.Links, w.Overlay = &link.Set{}, s.actual
	w.Locate = func(installed config.Locator) config.Locator {
		return func(call config.Located) (string, hcl.Diagnostics) {
			if targets[call.Path] == "" {
				if dir, diags := installed(call); !diags.HasErrors() {
					return dir, diags
				}
			}
			dir, err := s.fetch(ctx, w, call, targets[call.Path])
			if err != nil {
				return "", diag.Error(call.Range, "Cannot fetch module", fmt.Sprintf("%s: %s", call.Path, err))
			}
			return dir, nil
		}
	}
	loaded, diags := w.Load(ctx)
	if diags.HasErrors() {
		return nil, diags
	}
	s.tree, s.files = loaded.Tree, loaded.Files()
	s.variables, diags = w.Variables(ctx)
	return s, diags
}

// enterWorkspace plans the side in the workspace of its state, which a scratch folder knows nothing of.
func (t *trial) enterWorkspace(s *side) hcl.Diagnostics {
	if t.workspace == "" {
		w, diags := t.shared.Open(s.stateOptions)
		if diags.HasErrors() {
			return diags
		}
		t.workspace = w.Workspace
		_ = w.Close() // it opened nothing
	}
	s.options.Workspace, s.options.Vars = t.workspace, append(s.options.Vars, t.upgrade.varsIn(t.workspace)...)
	s.stateOptions.Vars = s.options.Vars
	return nil
}

func (s *side) actual(dir string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.overlay.actual(dir)
}

// fetch gets a call's code, at another ref if one is given, and returns where init would put it.
func (s *side) fetch(ctx context.Context, w *workdir.Workdir, call config.Located, ref string) (string, error) {
	from, err := source.Parse(call.Source)
	if err != nil {
		return "", err
	}
	pinned, _ := lockfile.ReadPins(w.Dir) // init reports its faults
	if ref != "" {
		from = from.At(ref)
	}
	if commit := pinned[lockfile.Tag{Repository: source.Repository(from.URL), Name: from.Ref}]; commit != "" {
		from = from.At(commit)
	}
	fetched, err := w.Install.Shared(ctx, from, call.Version)
	if err != nil {
		return "", err
	}
	place := filepath.Join(w.DataDir, "modules", strings.Join(call.Path.Calls(), "."))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.overlay[place], s.overlay[resolved(place)] = fetched.Top, fetched.Top
	return place + strings.TrimPrefix(fetched.Dir, fetched.Top), nil
}

// checkBackend refuses a unit's new module if it may keep its state somewhere else: both plans start
// from the old one's, so they could not show that.
func (s *side) checkBackend(old *side) hcl.Diagnostics {
	if maps.Equal(old.backend(), s.backend()) {
		return nil
	}
	return diag.Error(cmp.Or(s.tree.Module.Backend, old.tree.Module.Backend).Range, "The backend changes",
		"The new version may not find the state. Upgrade this caller by hand, with: terrace init -migrate-state")
}

// backend is the text of each argument in the backend block, and under "", its type.
func (s *side) backend() map[string]string {
	block := s.tree.Module.Backend
	if block == nil {
		return nil
	}
	texts := map[string]string{"": block.Type}
	arguments, _ := block.Body.JustAttributes() // nested blocks hold only ways to sign in
	for name, argument := range arguments {
		at := argument.Expr.Range()
		texts[name] = string(at.SliceBytes(s.files[at.Filename].Bytes))
	}
	return texts
}

// folders lists where the modules seem to be, the root first.
func (s *side) folders() (dirs []string) {
	for t := range s.tree.All() {
		dirs = append(dirs, environ.Resolve(s.options.Dir, t.Dir))
	}
	return dirs
}

// usesModulePath reports whether a fetched or overlaid module may read or write the files beside it.
func (s *side) usesModulePath() bool {
	for t := range s.tree.All() {
		dir := environ.Resolve(s.options.Dir, t.Dir)
		_, installed := below(s.options.DataDir, dir)
		if (installed || s.overlay.actual(dir) != dir) && slices.ContainsFunc(t.Module.Files, func(name string) bool {
			return bytes.Contains(s.files[name].Bytes, []byte("path.module"))
		}) {
			return true
		}
	}
	return false
}
