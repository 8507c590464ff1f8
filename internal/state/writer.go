package state

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/terrace-iac/terrace/internal/backend"
)

// writer keeps one journal, and sends the snapshots that it announces.
type writer struct {
	store   backend.Store
	options Options

	mu      sync.Mutex // guards history, and keeps it in the order of the file
	history *history
	journal *journal // nil until there is something to note
	broken  error    // why the journal takes no more records

	// Only one send runs at a time, and it owns these.
	last     *State // what history.saved stands for, if known
	torn     string // the hash of a torn state that is being repaired
	undoable bool   // the journal can rebuild a torn state
	backedUp bool
}

func newWriter(store backend.Store, options Options, h *history) *writer {
	return &writer{store: store, options: options, history: h}
}

// note appends a line to the journal. The caller holds mu.
func (w *writer) note(line []byte, err error) error {
	if w.broken != nil {
		return w.broken
	}
	if err == nil && w.journal == nil {
		err = w.startJournal()
	}
	if err == nil {
		err = w.journal.append(line)
	}
	if err != nil {
		w.broken = fmt.Errorf("the journal cannot be written: %w", err)
	}
	return w.broken
}

func (w *writer) startJournal() (err error) {
	if w.journal, err = createJournal(journalPrefix(w.store, w.options.DataDir)); err != nil {
		return err
	}
	return w.note(record{Start: &start{journalVersion, w.history.lineage, w.history.saved}}.line())
}

// send stores s, which holds the first so many changes, unless the stored state is no longer this run's.
// It does not stop for Ctrl-C, which is when saving matters most.
func (w *writer) send(s *State, changes int) ([]byte, error) {
	data, err := Encode(s)
	if err != nil {
		return nil, err
	}
	const slowLink = 256 << 10 // bytes a second
	limit := w.options.patience + time.Duration(len(data)/slowLink)*time.Second
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()

	next := &sending{Snapshot: stamp{s.Serial, hashOf(data), changes}}
	if err = w.prepare(ctx, next, len(data)); err == nil {
		err = w.write(ctx, data)
	}
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("the backend did not answer within %s", limit)
	}
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.note(record{Saved: true}.line()) // without it, the next run finds the snapshot by its hash
	w.history.confirm()
	w.last = s
	return data, nil
}

// prepare checks what is about to be overwritten, and announces the snapshot in the journal.
func (w *writer) prepare(ctx context.Context, next *sending, size int) error {
	stored, err := w.store.Read(ctx)
	if err != nil {
		return err
	}
	hash := hashOf(stored)
	w.mu.Lock()
	at, ours := w.history.find(hash)
	w.mu.Unlock()
	_, local := w.store.(*backend.File)
	switch {
	case hash == w.torn, w.undoable && backend.Torn(stored):
		w.undoable = true
	case !ours && !w.reformatted(stored):
		return backend.ErrMoved
	case local:
		if err := w.backUp(stored); err != nil {
			return err
		}
	}
	if store, ok := w.store.(backend.Piecemeal); ok && !w.undoable && store.MayTear(max(len(stored), size)) {
		next.Undo = &undo{stored, at.Changes}
	}
	// With a full disk, a remote backend is the only safe place left, so the snapshot still goes there.
	if err = w.announce(next); err != nil && local {
		return err
	}
	w.undoable = w.undoable || next.Undo != nil && err == nil
	return nil
}

// reformatted reports whether stored is the last snapshot in other bytes, as some servers return it.
func (w *writer) reformatted(stored []byte) bool {
	s, err := Decode(stored)
	return err == nil && w.last != nil && s.Lineage == w.last.Lineage && s.Serial == w.last.Serial && s.Equal(w.last)
}

func (w *writer) backUp(stored []byte) error {
	if w.backedUp || len(stored) == 0 || w.options.Backup == "-" {
		return nil
	}
	err := backend.WritePrivate(w.options.Backup, stored)
	w.backedUp = err == nil
	return err
}

func (w *writer) announce(next *sending) error {
	line, err := record{Sending: next}.line()
	w.mu.Lock()
	err = w.note(line, err)
	w.history.send(next)
	w.mu.Unlock()
	if err != nil {
		return err
	}
	return w.journal.sync()
}

// write takes a failure as success if the data arrived and only the answer was lost.
func (w *writer) write(ctx context.Context, data []byte) error {
	err := w.store.Write(ctx, data)
	if _, local := w.store.(*backend.File); err != nil && !local {
		if stored, readErr := w.store.Read(ctx); readErr == nil && string(stored) == string(data) {
			return nil
		}
	}
	return err
}

// settle notes that the stored snapshot needs no writing to hold all changes so far.
func (w *writer) settle(stored stamp) {
	w.mu.Lock()
	defer w.mu.Unlock()
	next := &sending{Snapshot: stored}
	// Without these records, the next run reaches the same conclusion from the content.
	_ = w.note(record{Sending: next}.line())
	_ = w.note(record{Saved: true}.line())
	w.history.send(next)
	w.history.confirm()
}
