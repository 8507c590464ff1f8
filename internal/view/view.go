// Package view shows a run to people and to programs. It prints only to the writers that it is given.
//
// A View carries what happens during a run. What a command prints once comes from a function: here
// for text, and in package export for JSON.
package view

import (
	"io"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/event"
	"github.com/terrace-iac/terrace/internal/plan"
	"github.com/terrace-iac/terrace/internal/state"
	"github.com/terrace-iac/terrace/internal/view/text"
	"github.com/terrace-iac/terrace/internal/view/value"
)

// Schemas finds a provider's schema by its canonical address. It returns nil if there is none.
type Schemas = value.Schemas

// Options say where and how a View writes.
type Options struct {
	Stdout, Stderr io.Writer

	AsOpenTofu      bool // events are spelt as OpenTofu's, where they differ from Terraform's
	JSON            bool // one event a line, all on Stdout; the options below then have no effect
	Color           bool
	CompactWarnings bool
	EveryWarning    bool // those that are alike are not folded
	Concise         bool // no lines about refreshes, reads and changes in progress
	ShowSensitive   bool // in plans and outputs, but never in diagnostics
	// Width is the number of columns if Stdout is a terminal, and otherwise 0. Only a terminal has
	// diagnostics wrapped, so that logs can be searched.
	Width int
	// Progress keeps a bar at the foot of the terminal. It needs a Width.
	Progress bool
}

// View is the output of one run. It is safe for concurrent use, and holds nothing back for more than a moment.
type View interface {
	// Writer takes text that is already laid out, and passes it to Stdout as it is, in order with the rest.
	io.Writer

	// Version opens the JSON stream. People see nothing.
	Version()
	// Message is a line or a paragraph of news.
	Message(s string)
	// Initializing is Message for a step of init. code is its message_code among Terraform's events.
	Initializing(code, s string)
	// Sources adds files for diagnostics to quote, by the names in their ranges.
	Sources(files map[string]*hcl.File)
	// Diagnostics shows errors on Stderr and warnings on Stdout. Repeats within one call are folded.
	Diagnostics(diags hcl.Diagnostics)

	// Refreshing tells the progress bar that the objects in s are about to be refreshed.
	Refreshing(s *state.State)
	// Event is the engine's event.Sink.
	Event(e event.Event)

	// Plan shows a plan, even an errored or an empty one.
	Plan(p *plan.Plan, schemas Schemas)
	// Resuming lists for programs the changes of a saved plan that is about to be applied. People have seen them.
	Resuming(p *plan.Plan)
	// Uncovered shows the changes of a later stage that no approved plan showed.
	Uncovered(next *plan.Plan, uncovered []*plan.Change, schemas Schemas)
	// Applied is the summary of an apply that ended without errors. With left, the plan whose work was
	// not done, it says so; follow it with Left.
	Applied(mode plan.Mode, n plan.Counts, left *plan.Plan)
	// Outputs lists the root module's outputs after an apply.
	Outputs(outputs map[string]state.Output)
	// Left names the work in a plan that was not applied, and the command that continues.
	Left(p *plan.Plan, command string)

	// Tests returns what shows the progress of terrace test. With schemas, it shows each run's plan or state too.
	Tests(schemas Schemas) TestView

	// Flush writes what is held back and clears the progress bar. Call it before a prompt, before anything
	// else writes to the terminal, and at exit. It returns the first error that writing has met.
	Flush() error
}

// New returns the View that the options ask for.
func New(o Options) View {
	if o.JSON {
		m := &machine{asOpenTofu: o.AsOpenTofu}
		m.stream = newStream(o.Stdout, m.still)
		return m
	}
	h := &human{Options: o, color: text.Color(o.Color)}
	h.stream = newStream(o.Stdout, h.still)
	if o.Progress && o.Width > 0 {
		h.bar = &bar{width: o.Width, color: h.color}
	}
	return h
}
