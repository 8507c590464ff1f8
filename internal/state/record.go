package state

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/go-json-experiment/json"

	"github.com/terrace-iac/terrace/internal/addr"
)

const journalVersion = 1

// record is one line of a journal: a checksum, a space, and this as JSON with one field set.
type record struct {
	Start   *start    `json:"start,omitzero"` // always the first
	Intent  *intent   `json:"intent,omitzero"`
	Change  *changeV1 `json:"change,omitzero"`
	Sending *sending  `json:"sending,omitzero"`
	Saved   bool      `json:"saved,omitzero"` // the backend has taken what was last sent
}

type start struct {
	Version int    `json:"version"`
	Lineage string `json:"lineage"`
	Stored  stamp  `json:"stored"`
}

// stamp identifies a snapshot, and says how many of the journal's changes it holds.
type stamp struct {
	Serial  uint64 `json:"serial"`
	Hash    string `json:"sha256"`
	Changes int    `json:"changes"`
}

func hashOf(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

type intent struct {
	Object place  `json:"object"`
	Action string `json:"action"`
}

type place struct {
	Address string `json:"address"`
	Deposed string `json:"deposed,omitzero"`
}

func placeOf(at addr.Object) place { return place{at.ResourceInstance.String(), at.Deposed} }

func (p place) parse() (addr.Object, error) {
	at, err := addr.ParseResourceInstance(p.Address)
	return addr.Object{ResourceInstance: at, Deposed: p.Deposed}, err
}

type sending struct {
	Snapshot stamp `json:"snapshot"`
	Undo     *undo `json:"undo,omitzero"`
}

// undo is what a store held before the first write that could tear it.
type undo struct {
	Data    []byte `json:"data"`
	Changes int    `json:"changes"`
}

type changeV1 struct {
	Updates []updateV1 `json:"updates,omitempty"`
	Results *fileV4    `json:"results,omitzero"`
}

type updateV1 struct {
	Object   place       `json:"object"`
	Instance *instanceV4 `json:"instance,omitzero"`
}

// change is a step from one state to the next.
type change struct {
	updates []Update
	results *State // holds the new outputs and checks, or is nil
}

func (c change) applyTo(s *State) {
	s.Apply(c.updates...)
	if c.results != nil {
		s.Outputs, s.Checks = c.results.Outputs, c.results.Checks
	}
}

func (c change) line() ([]byte, error) {
	stored := &changeV1{Updates: make([]updateV1, len(c.updates))}
	for i, u := range c.updates {
		stored.Updates[i].Object = placeOf(u.Addr)
		if u.Object != nil {
			instance, err := encodeInstance(member{Object: u.Object})
			if err != nil {
				return nil, fmt.Errorf("%s: %w", u.Addr, err)
			}
			instance.Provider = u.Object.Provider.String()
			stored.Updates[i].Instance = &instance
		}
	}
	if c.results != nil {
		var err error
		if stored.Results, err = encodeState(c.results); err != nil {
			return nil, err
		}
	}
	return record{Change: stored}.line()
}

func (d decoder) change(stored *changeV1) (c change, err error) {
	c.updates = make([]Update, len(stored.Updates))
	for i, u := range stored.Updates {
		if c.updates[i].Addr, err = u.Object.parse(); err == nil && u.Instance != nil {
			c.updates[i].Object, err = d.object(u.Instance, "")
		}
		if err != nil {
			return c, err
		}
	}
	if stored.Results != nil {
		c.results, err = d.state(stored.Results)
	}
	return c, err
}

func (r record) line() ([]byte, error) {
	body, err := marshal(&r)
	return append(checksum(body), body...), err
}

func checksum(body []byte) []byte { return fmt.Appendf(nil, "%08x ", crc32.ChecksumIEEE(body)) }

const checksumLen = 9

func intact(line []byte) bool {
	return len(line) > checksumLen && bytes.Equal(line[:checksumLen], checksum(line[checksumLen:]))
}

// parseHistory reads a journal, and returns how many of its bytes are whole records. A crash may
// tear the end. Damage with whole records after it is an error, since work would be skipped.
func parseHistory(data []byte) (h *history, whole int, err error) {
	h = &history{}
	d, torn, number := newDecoder(), false, 0
	for line := range bytes.Lines(data) {
		if !intact(line) {
			torn = true
			continue
		}
		number++
		var r record
		switch err := json.Unmarshal(line[checksumLen:], &r); {
		case number == 1 && r.Start != nil && r.Start.Version != journalVersion:
			return nil, 0, fmt.Errorf("it has format version %d, which only another release of terrace reads", r.Start.Version)
		case torn || err != nil || (number == 1) != (r.Start != nil) || h.read(d, r) != nil:
			return nil, 0, fmt.Errorf("it is damaged on line %d", number)
		}
		whole += len(line)
	}
	if number == 0 && bytes.Contains(data, []byte("\n")) {
		return nil, 0, errors.New("it is damaged on line 1")
	}
	return h, whole, nil
}
