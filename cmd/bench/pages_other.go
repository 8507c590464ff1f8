//go:build !linux

package main

import "errors"

func recache(string, bool) error { return errors.New("the benchmark needs Linux") }
