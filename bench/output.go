//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/bench/internal/results"
)

var formats = map[string]struct {
	about string
	write func(*results.Run, io.Writer) error
}{
	"json": {"every sample as JSON", (*results.Run).WriteJSON},
	"csv":  {"the medians as CSV", (*results.Run).WriteCSV},
	"md":   {"the table as Markdown", (*results.Run).WriteMarkdown},
	"html": {"a report with plots", (*results.Run).WriteHTML},
	"svg":  {"the plots alone", (*results.Run).WriteSVG},
}

// outputs maps each path, or "-" for standard output, to its format.
type outputs map[string]string

// add refuses now a path that could not be written after the run.
func (o *outputs) add(format, path string) error {
	if path = filepath.Clean(path); (*o)[path] != "" {
		return fmt.Errorf("-%s goes there already", (*o)[path])
	}
	if path != "-" {
		target := path
		if info, err := os.Stat(path); err != nil {
			target = filepath.Dir(path)
		} else if info.IsDir() {
			return errors.New("it is a directory; name a file")
		}
		if err := unix.Access(target, unix.W_OK); err != nil {
			return fmt.Errorf("cannot write to %s: %w", target, err)
		}
	}
	if *o == nil {
		*o = outputs{}
	}
	(*o)[path] = format
	return nil
}

// write writes every output that it can, and the table unless standard output is taken.
func (o outputs) write(run *results.Run) error {
	var errs []error
	for path, format := range o {
		var text bytes.Buffer
		err := formats[format].write(run, &text)
		if err == nil && path == "-" {
			_, err = text.WriteTo(os.Stdout)
		} else if err == nil {
			err = os.WriteFile(path, text.Bytes(), 0o666)
		}
		errs = append(errs, err)
	}
	if o["-"] == "" {
		errs = append(errs, run.WriteTable(os.Stdout))
	}
	return errors.Join(errs...)
}
