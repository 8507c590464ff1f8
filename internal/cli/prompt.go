package cli

import (
	"context"
	"strings"

	"golang.org/x/term"

	"github.com/terrace-iac/terrace/internal/limit"
	"github.com/terrace-iac/terrace/internal/view/text"
)

// canAsk reports whether the command may put a question.
func (r *run) canAsk() bool { return r.input && !r.look.JSON }

// ask puts a question and reads one line. There is no answer at the end of input, or after an interrupt.
func (r *run) ask(ctx context.Context, question, detail string, secret bool) (answer string, ok bool) {
	color := text.Color(r.look.Color)
	prompt := color.Paint(text.Bold, text.Clean(question)) + "\n"
	if detail != "" {
		prompt += text.Clean(detail) + "\n\n"
	}
	_, _ = r.view.Write([]byte(prompt + "  " + color.Paint(text.Bold, "Enter a value:") + " ")) // Flush has the error
	r.flush()
	defer r.view.Message("")

	fd, onTerminal := terminal(r.Stdin)
	if !secret || !onTerminal {
		return r.readLine(ctx)
	}
	if before, err := term.GetState(fd); err == nil {
		// An interrupt leaves the read hanging, with echo off.
		defer func() { _ = term.Restore(fd, before) }()
	}
	return await(ctx, func() (string, bool) {
		line, err := term.ReadPassword(fd)
		return string(line), err == nil
	})
}

// confirm asks a question that only "yes" approves.
func (r *run) confirm(ctx context.Context, question, detail string) (yes, answered bool) {
	answer, answered := r.ask(ctx, "\n"+question, detail, false)
	return strings.TrimSpace(answer) == "yes", answered
}

// readLine reads a line of standard input, without its ending.
func (r *run) readLine(ctx context.Context) (line string, ok bool) {
	line, ok = await(ctx, func() (string, bool) {
		var line []byte
		for {
			part, more, err := r.lines.ReadLine()
			if line = append(line, part...); !more || len(line) > int(limit.Source) {
				return string(line), err == nil || len(line) > 0
			}
		}
	})
	return line, ok && r.check("Cannot read a line of standard input", limit.Source.Check(int64(len(line))))
}

// await gives up on a read when ctx is done. Nothing is read after that.
func await(ctx context.Context, read func() (string, bool)) (string, bool) {
	if ctx.Err() != nil {
		return "", false
	}
	lines := make(chan string, 1)
	go func() {
		defer close(lines)
		if line, ok := read(); ok {
			lines <- line
		}
	}()
	select {
	case line, ok := <-lines:
		return line, ok
	case <-ctx.Done():
		return "", false
	}
}

func indent(s string) string {
	if s = strings.TrimSpace(s); s == "" {
		return ""
	}
	return "  " + strings.ReplaceAll(s, "\n", "\n  ")
}
