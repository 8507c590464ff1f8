// Package state reads and writes state version 4, and keeps it whole through a crash with a journal.
package state

import (
	"maps"
	"slices"

	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/addr"
)

// State is one snapshot.
type State struct {
	Lineage          string // "" until it is first saved
	Serial           uint64
	TerraformVersion string // as found

	Objects map[addr.Object]*Object
	Outputs map[string]Output
	Checks  []Check
}

// Object is one stored object. Snapshots share it, so change a copy and never the original.
type Object struct {
	Provider addr.ProviderConfig // with the host as it was stored
	Tainted  bool

	SchemaVersion   int64
	Attributes      []byte            // JSON, which only the schema can decode
	Flat            map[string]string // in place of Attributes, in very old states
	Sensitive       []cty.Path
	Private         []byte
	Identity        []byte // JSON
	IdentityVersion int64

	// Dependencies are the sorted addresses of all blocks that it depends on, however indirectly.
	Dependencies []string
	// Reads are the sorted addresses of the instances in its own cycle group that it waits for.
	// The peers drop them when they write.
	Reads               []string
	CreateBeforeDestroy bool
	SkipDestroy         bool
	// Triggered is set when replace_triggered_by fired in one stage and the replacement waits for a later one.
	Triggered bool
	// Footing is the sorted addresses of the blocks that its provider was configured from and that may come to have no instance.
	Footing []string
}

// Output is an output of the root module. Its value has no marks.
type Output struct {
	Value     cty.Value
	Sensitive bool
}

// Check is the outcome of the conditions of one block.
type Check struct {
	Kind    string // resource, output, check or var
	Address string // of the block, without keys
	Status  Status
	Objects []CheckedObject
}

// CheckedObject is the outcome for one instance.
type CheckedObject struct {
	Address  string
	Status   Status
	Failures []string
}

// Status is the outcome of a condition.
type Status string

// The statuses.
const (
	Pass    Status = "pass"
	Fail    Status = "fail"
	Errored Status = "error"
	Unknown Status = "unknown"
)

// New returns an empty state.
func New() *State {
	return &State{Objects: map[addr.Object]*Object{}, Outputs: map[string]Output{}}
}

// Clone returns a state whose maps can be changed without touching s.
func (s *State) Clone() *State {
	c := *s
	c.Objects, c.Outputs = maps.Clone(s.Objects), maps.Clone(s.Outputs)
	return &c
}

// Addresses lists the objects in the peers' order.
func (s *State) Addresses() []addr.Object {
	all := slices.Collect(maps.Keys(s.Objects))
	addr.Sort(all, func(o addr.Object) addr.Object { return o })
	return all
}

// Update stores one object, or removes it if Object is nil.
type Update struct {
	Addr   addr.Object
	Object *Object
}

// Apply makes the updates.
func (s *State) Apply(updates ...Update) {
	for _, u := range updates {
		if u.Object == nil {
			delete(s.Objects, u.Addr)
		} else {
			s.Objects[u.Addr] = u.Object
		}
	}
}

// Recorder keeps an apply's work safe as it happens. Each stage calls Begin, then Intend and Record
// from many goroutines, then Commit. It copies the states that it is given, and owns their lineage and serial.
type Recorder interface {
	// Begin gives the state that the stage starts from: the stored one after moves, imports and refresh.
	Begin(start *State) error
	// Intend notes that a provider is about to create, update or delete an object.
	// If it fails, the work could not be kept and must not start.
	Intend(object addr.Object, action string) error
	// Record makes the updates as one, and settles any intent on their addresses. When it returns they
	// survive the death of the process. If it fails, they are still part of what Commit is given.
	Record(updates ...Update) error
	// Commit stores the state that the stage ended with, whether it succeeded or not.
	Commit(end *State) error
}
