package modules

import (
	"fmt"
	"strings"

	"github.com/terrace-iac/terrace/internal/fleet"
	"github.com/terrace-iac/terrace/internal/fleet/verdict"
	"github.com/terrace-iac/terrace/internal/view/text"
)

// maxReasons keeps one large root from filling a pull request's comment.
const maxReasons = 30

// Upgrade shows each caller's verdict, then what lies behind it.
func (s *Sheet) Upgrade(callers []*fleet.Caller) {
	var rows [][]string
	var counts [verdict.Unchecked + 1]int
	written, proposed := 0, false
	for _, c := range callers {
		result := ""
		switch {
		case c.Written:
			result = "rewritten"
			written++
		case c.Held != "":
			result = "not rewritten"
		case c.From == c.To && c.Verdict == verdict.Same:
			result = "up to date"
		}
		counts[c.Verdict]++
		proposed = proposed || len(c.Moves) > 0 && !c.Moved
		rows = append(rows, []string{c.Root, c.From, c.To, c.Verdict.String(), result})
	}
	s.table("Verdict", []string{"Root", "From", "To", "Verdict", "Source"}, rows)
	for _, c := range callers {
		s.list(fmt.Sprintf("%s: %s", c.Root, c.Verdict), reasons(c))
	}
	var totals []string
	for v, n := range counts {
		if n > 0 {
			totals = append(totals, fmt.Sprintf("%d %s", n, verdict.Verdict(v)))
		}
	}
	summary := fmt.Sprintf("%s: %s.", text.Count(len(callers), "caller"), strings.Join(totals, ", "))
	if written > 0 {
		summary += fmt.Sprintf(" Rewrote %d; run init and apply in each.", written)
	}
	if proposed {
		summary += " To count the proposed moves, add -moves."
	}
	s.Say(summary)
}

func reasons(c *fleet.Caller) (lines []string) {
	for _, problem := range c.Errors {
		lines = append(lines, problem.Error())
	}
	var moves []string
	for _, o := range c.Objects {
		line := o.Action + " " + o.Address
		if o.Action == "none" {
			line = "no longer changes " + o.Address
		}
		if o.MovedFrom != "" {
			line += ", from " + o.MovedFrom
		}
		if o.Arguments != nil {
			line += " (" + strings.Join(o.Arguments, ", ") + ")"
		}
		if o.Workspace != "" {
			line += " in the workspace " + o.Workspace
		}
		if o.Action == "move" {
			moves = append(moves, line)
		} else {
			lines = append(lines, line)
		}
	}
	for _, m := range c.Moves {
		if !c.Moved {
			lines = append(lines, fmt.Sprintf("proposed: move %s to %s", m.From, m.To))
		}
	}
	if lines = append(lines, moves...); len(lines) > maxReasons {
		lines = append(lines[:maxReasons], fmt.Sprintf("and %d more, which -json lists", len(lines)-maxReasons))
	}
	if c.Held != "" {
		lines = append(lines, "not rewritten: "+c.Held)
	}
	return append(lines, c.Notes...)
}
