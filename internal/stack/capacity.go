package stack

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	system "github.com/pbnjay/memory"
	"github.com/terrace-iac/terrace/internal/install"
	"golang.org/x/sync/semaphore"
)

// With no --parallelism, only as many units start at once as keep the cores busy: more would just
// hold memory. A unit that waits for a cloud stops counting, and then only memory limits how many run.

// glance is how often a full queue looks whether its units are only waiting.
const glance = 25 * time.Millisecond

// onlyWaits reports whether a unit that has run this long should stop counting against the cores.
func onlyWaits(age time.Duration) bool {
	if age < 8*glance || age > 2*time.Second {
		return age > 2*time.Second
	}
	// Linux says how many threads can run right now, this one included. Elsewhere age alone decides.
	text, _ := os.ReadFile("/proc/loadavg")
	var load [3]float64
	var runnable int
	_, err := fmt.Sscanf(string(text), "%f %f %f %d/", &load[0], &load[1], &load[2], &runnable)
	return err == nil && runnable <= runtime.GOMAXPROCS(0)
}

// memory caps how many providers live at once, at what half of the machine can hold.
type memory struct {
	size int64
	free *semaphore.Weighted
}

// newMemory sets no cap if the user has set one.
func newMemory(unlimited bool) *memory {
	size := uint64(math.MaxInt64)
	if total := system.TotalMemory(); total > 0 && !unlimited {
		text, _ := os.ReadFile("/sys/fs/cgroup/memory.max") // only a Linux container has a number there
		if limit, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
			total = min(total, limit)
		}
		size = total / 2
	}
	return &memory{int64(size), semaphore.NewWeighted(int64(size))}
}

// reserve waits until there is room for a unit with these providers, which may be nil. After an interrupt it just returns.
func (m *memory) reserve(ctx context.Context, installed *install.Installed) (release func()) {
	const perProcess = 16 << 20
	need := int64(perProcess)
	for _, pkg := range cmp.Or(installed, &install.Installed{}).Packages {
		// A process holds about a quarter of its file's size in memory of its own.
		if info, err := os.Stat(pkg.Executable); err == nil {
			need += perProcess + info.Size()/4
		}
	}
	need = min(need, m.size)
	if m.free.Acquire(ctx, need) != nil {
		return func() {}
	}
	return func() { m.free.Release(need) }
}
