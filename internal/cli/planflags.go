package cli

import (
	"fmt"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/limit"
	"github.com/terrace-iac/terrace/internal/plan"
)

// planFlags are the choices that shape a plan, as they were typed.
type planFlags struct {
	destroy, refreshOnly, skipRefresh bool

	targets, targetFiles   []string
	excludes, excludeFiles []string
	replace, allowChange   []string
}

// scope declares the flags of every command that makes a plan.
func (p *planFlags) scope(f *flags) {
	f.variables()
	f.locking()
	f.input()
	f.events()
	f.warnings()
	f.sensitive()
	f.parallelism()
	f.BoolVar(&f.run.look.Concise, "concise", false, "Leave out the lines about work in progress.")
	f.BoolVar(&f.run.options.AllowLinks, "allow-links", false, "Let the state be changed while a module link is in use.")
	f.list(&p.targets, "target", "Keep to the resource or module at an `ADDRESS`, and what it needs.")
	f.list(&p.targetFiles, "target-file", "Read -target addresses from a `FILE`, one a line.")
	f.list(&p.excludes, "exclude", "Leave out the resource or module at an `ADDRESS`, and what needs it.")
	f.list(&p.excludeFiles, "exclude-file", "Read -exclude addresses from a `FILE`, one a line.")
}

// refresh declares -refresh.
func (p *planFlags) refresh(f *flags) {
	f.Var(negated{&p.skipRefresh}, "refresh", "Do not read the real objects first. This is faster, and misses outside changes.")
}

// all declares the flags that plan and apply share.
func (p *planFlags) all(f *flags) {
	p.scope(f)
	p.refresh(f)
	f.BoolVar(&p.destroy, "destroy", false, "Plan to destroy everything.")
	f.BoolVar(&p.refreshOnly, "refresh-only", false, "Plan only to bring the state in line with the real objects.")
	f.list(&p.replace, "replace", "Replace the resource instance at an `ADDRESS`, even if it has not changed.")
	f.list(&p.allowChange, "allow-change", "Let the resource at an `ADDRESS` change in spite of prevent_change.")
}

// options checks the flags, and reports all that is wrong with them.
func (p *planFlags) options(r *run) (plan.Options, hcl.Diagnostics) {
	var diags hcl.Diagnostics
	refuse := func(wrong bool, detail string) {
		if wrong {
			diags = diags.Extend(diag.Error(hcl.Range{}, "Incompatible flags", detail))
		}
	}
	addresses := func(flag string, texts, files []string) []addr.Target {
		targets, more := parseTargets(r, flag, texts, files)
		diags = diags.Extend(more)
		return targets
	}
	o := plan.Options{
		SkipRefresh: p.skipRefresh,
		Targets:     addresses("-target", p.targets, p.targetFiles),
		Excludes:    addresses("-exclude", p.excludes, p.excludeFiles),
		Replace:     addresses("-replace", p.replace, nil),
		AllowChange: addresses("-allow-change", p.allowChange, nil),
	}
	switch {
	case p.destroy:
		o.Mode = plan.Destroy
	case p.refreshOnly:
		o.Mode = plan.RefreshOnly
	}
	refuse(p.destroy && p.refreshOnly, "Give only one of -destroy and -refresh-only.")
	refuse(p.refreshOnly && p.skipRefresh, "-refresh=false would leave -refresh-only with no work. Drop one.")
	refuse(len(o.Targets) > 0 && len(o.Excludes) > 0, "Give either -target or -exclude, not both.")
	refuse(len(o.Replace) > 0 && o.Mode != plan.Normal, "-replace cannot go with -destroy or -refresh-only. Drop one.")
	for _, t := range o.Replace {
		if t.IsModule() || t.Resource.Mode != addr.Managed {
			diags = diags.Extend(diag.Error(hcl.Range{}, "Invalid -replace address", fmt.Sprintf("%s is not a managed resource, so it cannot be replaced.", t)))
		}
	}
	return o, diags
}

func parseTargets(r *run, flag string, texts, files []string) (targets []addr.Target, diags hcl.Diagnostics) {
	add := func(text, where string) {
		if t, err := addr.ParseTarget(text); err == nil {
			targets = append(targets, t)
		} else {
			diags = diags.Extend(diag.Error(hcl.Range{}, fmt.Sprintf("Invalid %s address %q%s", flag, text, where), err.Error()))
		}
	}
	for _, text := range texts {
		add(text, "")
	}
	for _, name := range files {
		data, err := limit.Source.ReadFile(r.path(name))
		diags = diags.Extend(diag.FromError("Cannot read the "+flag+"-file", err))
		// Read as one line, a file whose first is a comment would exclude nothing.
		if unreadable := config.CheckText(data, name); unreadable != nil {
			diags = diags.Extend(unreadable)
			continue
		}
		for i, line := range strings.Split(strings.TrimPrefix(string(data), "\ufeff"), "\n") {
			if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "#") {
				add(line, fmt.Sprintf(" on %s line %d", name, i+1))
			}
		}
	}
	// Otherwise an empty list of targets would mean everything.
	if flag == "-target" && len(files) > 0 && len(targets) == 0 && !diags.HasErrors() {
		diags = diag.Error(hcl.Range{}, "No targets", "The -target-file holds no address. Add one, or drop the flag to plan everything.")
	}
	return targets, diags
}
