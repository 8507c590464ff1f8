package cli

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/engine"
)

// flags are those of one command. In a flag's usage, a `WORD` in back quotes names its value.
// The methods declare the groups that many commands share, and that fill in the run.
type flags struct {
	*flag.FlagSet
	run *run
}

func newFlags(r *run) *flags {
	f := &flags{flag.NewFlagSet("", flag.ContinueOnError), r}
	f.SetOutput(io.Discard)
	f.BoolFunc("no-color", "Do not use colour.", func(value string) error {
		off, err := strconv.ParseBool(value)
		r.look.Color = r.look.Color && !off
		return err
	})
	return f
}

// list declares a flag that may be repeated.
func (f *flags) list(values *[]string, name, usage string) {
	f.Func(name, usage+" May be repeated.", func(value string) error {
		*values = append(*values, value)
		return nil
	})
}

// ignored declares switches that pipelines pass to the peers, and that have nothing to do here.
// Help leaves them out.
func (f *flags) ignored(names ...string) {
	for _, name := range names {
		f.Bool(name, false, "")
	}
}

// variables declares -var and -var-file.
func (f *flags) variables() {
	add := func(file bool) func(string) error {
		return func(text string) error {
			f.run.options.Vars = append(f.run.options.Vars, config.VarOption{File: file, Text: text})
			return nil
		}
	}
	f.Func("var", "Set a variable of the root module, as `NAME=VALUE`. May be repeated.", add(false))
	f.Func("var-file", "Set variables from a `FILE`. May be repeated.", add(true))
}

// locking declares -lock and -lock-timeout.
func (f *flags) locking() {
	f.Var(negated{&f.run.options.NoLock}, "lock", "Do not lock the state. This is unsafe if anyone else may run.")
	f.DurationVar(&f.run.options.LockTimeout, "lock-timeout", 0, "Wait up to a `DURATION`, such as 5m, for the state lock.")
}

// stateFile declares -state, for a command that only reads.
func (f *flags) stateFile() {
	f.StringVar(&f.run.options.State, "state", "", "Use the state in a `FILE`, in place of the local backend's.")
}

// stateFiles declares -state, -state-out and -backup. The command saves through Workdir.Destination.
func (f *flags) stateFiles() {
	f.stateFile()
	f.StringVar(&f.run.options.StateOut, "state-out", "", "Write the new state to a `FILE`, and leave the one that was read.")
	f.StringVar(&f.run.options.Backup, "backup", "", "Keep the previous local state in a `FILE`, or nowhere if it is -.")
}

// input declares -input.
func (f *flags) input() {
	f.BoolVar(&f.run.input, "input", f.run.input, "Ask nothing: fail if a value or an approval is missing.")
}

// events declares the -json that turns the view into a stream of events.
func (f *flags) events() {
	f.BoolVar(&f.run.look.JSON, "json", false, "Print one JSON event a line. Nothing is asked.")
}

// warnings declares the flags that choose which warnings are shown, and how.
func (f *flags) warnings() {
	f.BoolVar(&f.run.look.CompactWarnings, "compact-warnings", false, "Show only the summary of each warning, unless there are errors.")
	f.Var(negated{&f.run.look.EveryWarning}, "consolidate-warnings", "Show each of the warnings that are alike.")
	f.ignored("consolidate-errors")
	f.Func("deprecation", "Warn of deprecated variables and outputs in a `SCOPE`: module:all, module:local or module:none.", func(scope string) error {
		unwanted, ok := map[string][]diag.Deprecation{
			"module:all": nil, "module:local": {diag.InFetchedModule}, "module:none": {diag.InFetchedModule, diag.InLocalModule},
		}[scope]
		if f.run.unwanted = unwanted; !ok {
			return errors.New("it must be module:all, module:local or module:none")
		}
		return nil
	})
}

// sensitive declares -show-sensitive.
func (f *flags) sensitive() {
	f.BoolVar(&f.run.look.ShowSensitive, "show-sensitive", false, "Print sensitive values in clear.")
}

// parallelism declares -parallelism.
func (f *flags) parallelism() {
	f.Func("parallelism", fmt.Sprintf("Run at most `N` operations at once. The default is %d.", engine.DefaultParallelism), func(value string) (err error) {
		if f.run.options.Parallelism, err = strconv.Atoi(value); err != nil || f.run.options.Parallelism < 1 {
			return errors.New("it must be a whole number of at least 1")
		}
		return nil
	})
}

// explain words an error from Parse.
func (f *flags) explain(err error) string {
	if name, unknown := strings.CutPrefix(err.Error(), "flag provided but not defined: "); unknown {
		return fmt.Sprintf("terrace %s has no flag %s.%s", f.run.command.name, name, diag.Suggest(name, f.names()))
	}
	if malformed, ok := strings.CutPrefix(err.Error(), "bad flag syntax: "); ok {
		name, _, _ := strings.Cut(malformed, "=") // the rest may be a secret
		return fmt.Sprintf("%s is not how a flag is written. Write -NAME or -NAME=VALUE.", name)
	}
	return strings.ToUpper(err.Error()[:1]) + err.Error()[1:] + "."
}

// documented lists the flags that help shows, by name.
func (f *flags) documented() []*flag.Flag {
	var all []*flag.Flag
	f.VisitAll(func(one *flag.Flag) {
		if one.Usage != "" {
			all = append(all, one)
		}
	})
	return all
}

func (f *flags) names() []string {
	var names []string
	for _, one := range f.documented() {
		names = append(names, "-"+one.Name)
	}
	return names
}

// negated is a switch that is on by default, for a field that is set when it is off.
// Its usage says what -NAME=false does.
type negated struct{ off *bool }

func (negated) IsBoolFlag() bool { return true }

func (n negated) String() string { return strconv.FormatBool(n.off == nil || !*n.off) }

func (n negated) Set(value string) error {
	on, err := strconv.ParseBool(value)
	if err != nil {
		return errors.New("it must be true or false")
	}
	*n.off = !on
	return nil
}
