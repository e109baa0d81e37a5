//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/ringlane/ringlane/internal/testing/release"
)

// pkg is a package as go list describes it.
type pkg struct {
	ImportPath, Dir           string
	TestGoFiles, XTestGoFiles []string
}

func (p pkg) binary() string { return filepath.Base(p.Dir) + ".test" }

// findPackages expands directory patterns such as ./cm or ./..., across module boundaries, to the
// packages that have a test matching run.
func findPackages(ctx context.Context, patterns []string, run string) ([]pkg, error) {
	topLevel, _, _ := strings.Cut(run, "/")
	wanted, err := regexp.Compile(topLevel)
	if err != nil {
		return nil, fmt.Errorf("-run: %w", err)
	}
	var found []pkg
	for _, pattern := range patterns {
		dir, recursive := strings.CutSuffix(pattern, "/...")
		if _, err := os.Stat(dir); err != nil {
			return nil, fmt.Errorf("%w (name packages by directory, as ./cm or ./...)", err)
		}
		dirs, operand := []string{dir}, "."
		if recursive {
			dirs, operand = append(dirs, modulesBelow(dir)...), "./..."
		}
		for _, dir := range dirs {
			out, err := goCommand(ctx, dir, false, "list", "-e", "-json=ImportPath,Dir,TestGoFiles,XTestGoFiles", operand).Output()
			if err != nil {
				return nil, fmt.Errorf("go list in %s: %w", dir, err)
			}
			for list := json.NewDecoder(bytes.NewReader(out)); list.More(); {
				var p pkg
				if err := list.Decode(&p); err != nil {
					return nil, err
				}
				if p.hasTest(wanted) {
					found = append(found, p)
				}
			}
		}
	}
	return found, nil
}

func modulesBelow(root string) (dirs []string) {
	_ = filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil || path == root:
		case d.IsDir() && (d.Name() == "testdata" || d.Name()[0] == '.'):
			return fs.SkipDir
		case d.Name() == "go.mod" && filepath.Dir(path) != filepath.Clean(root):
			dirs = append(dirs, filepath.Dir(path))
		}
		return nil
	})
	return dirs
}

var testFunc = regexp.MustCompile(`(?m)^func ((?:Test|Benchmark)\w*)\(`)

func (p pkg) hasTest(wanted *regexp.Regexp) bool {
	for _, name := range slices.Concat(p.TestGoFiles, p.XTestGoFiles) {
		source, _ := os.ReadFile(filepath.Join(p.Dir, name))
		for _, match := range testFunc.FindAllSubmatch(source, -1) {
			if wanted.Match(match[1]) {
				return true
			}
		}
	}
	return false
}

func goCommand(ctx context.Context, dir string, race bool, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	cmd.Env = append(cmd.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0")
	if race {
		cmd.Env = append(cmd.Env, "CGO_ENABLED=1")
	}
	return cmd
}

// build puts the package's test binary in dir, with a program for each testdata/lab/NAME.c
// and testdata/release/NAME.
func (p pkg) build(ctx context.Context, dir string, race bool) error {
	args := []string{"test", "-c", "-vet=off", "-ldflags=-w", fmt.Sprint("-race=", race), "-o", filepath.Join(dir, p.binary())}
	if err := goCommand(ctx, p.Dir, race, args...).Run(); err != nil {
		return fmt.Errorf("build %s: %w", p.ImportPath, err)
	}
	sources, _ := filepath.Glob(filepath.Join(p.Dir, "testdata/lab/*.c"))
	for _, source := range sources {
		program := filepath.Join(dir, strings.TrimSuffix(filepath.Base(source), ".c"))
		out, err := exec.CommandContext(ctx, "gcc", "-O1", "-Wall", "-o", program, source, "-lrdmacm", "-libverbs").CombinedOutput()
		if err != nil {
			return fmt.Errorf("build %s: %w\n%s", source, err, out)
		}
	}
	return release.Prebuild(ctx, p.Dir, dir)
}
