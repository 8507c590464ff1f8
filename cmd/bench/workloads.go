package main

import "slices"

// workload is one row of the benchmark.
type workload struct {
	name     string
	generate func(size int) project
	size     int
	unit     string // what size counts

	// How many times faster and smaller than the best peer terrace should be.
	// A workload with no goals is a growth series: terrace alone, against itself at a tenth of the size.
	speedGoal, memoryGoal float64
}

// growthGoal is how many times the time and memory ten times the size may cost.
const growthGoal = 12

var workloads = []workload{
	{"small", small, 24, "blocks", 4, 1},
	{"modules", modules, 400, "module calls", 4, 2},
	{"wide", wideOverSet, 1000, "objects", 8, 2},
	{"wide-3000", wideOverSet, 3000, "objects", 20, 2},
	{"wide-map", wide(byIndex), 1000, "objects", 4, 2},
	{"wide-map-3000", wide(byIndex), 3000, "objects", 4, 2},
	{"documents", documents, 60, "objects", 4, 1},
	{"aws", aws, 20, "objects", 4, 2},
	{"estate", estate, 80, "units", 10, 2},
	{"aws-estate", awsEstate, 10, "units", 10, 2},
	{"staged", staged, 60, "objects", 4, 1},
	{"fleet", fleet, 100, "roots", 10, 0},

	{"growth-index", wide(byIndex), 50000, "objects", 0, 0},
	{"growth-lookup", wide(byLookup), 50000, "objects", 0, 0},
	{"growth-element", wide(byElement), 50000, "objects", 0, 0},
	{"growth-try", wide(byTry), 50000, "objects", 0, 0},
	{"growth-conditional", wide(byConditional), 50000, "objects", 0, 0},
	{"growth-local", wide(byLocal), 50000, "objects", 0, 0},
	{"growth-output", wide(byOutput), 50000, "objects", 0, 0},
	{"growth-chain", chain, 10000, "instances", 0, 0},
	{"growth-units", estate, 1000, "units", 0, 0},
}

func (w workload) isGrowth() bool { return w.speedGoal == 0 }

// trial is one tool on one size of a workload.
type trial struct {
	workload workload
	tool     string
	size     int
}

func (w workload) trials(tools []string) []trial {
	if w.isGrowth() {
		if !slices.Contains(tools, terrace) {
			return nil
		}
		return []trial{{w, terrace, max(w.size/10, 1)}, {w, terrace, w.size}}
	}
	var trials []trial
	for _, tool := range tools {
		trials = append(trials, trial{w, tool, w.size})
	}
	return trials
}
