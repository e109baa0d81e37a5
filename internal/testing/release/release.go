//go:build linux

// Package release builds a test's own small program against the first release or against today's
// code, so that the two can meet as processes.
//
// A program is a package main in the test's testdata/release/NAME. It may import the standard
// library and the root module's public packages.
//
//	old, today := release.First.Cmd(t, "echo"), release.Today.Cmd(t, "echo")
//	server := proctest.Start(t, old("listen", "shm"))
//	proctest.Run(t, today("dial", server.Line()))
//
// The programs join the device model if the test has started one. In the lab, whose guests are too
// slow to compile, they come from [Prebuild] and run on either guest.
package release

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// Commit is the first release.
const Commit = "a8b5954cb81eb5e1071396ec9acb61cdd299799b"

const (
	module   = "github.com/ringlane/ringlane"
	programs = "testdata/release"
)

// A Version is a state of the root module that a program can be built against.
type Version string

// The versions.
const (
	First Version = "first" // [Commit], from the repository's history
	Today Version = "today" // the working tree
)

// Cmd builds testdata/release/NAME, and returns a function that describes a run of it with some
// arguments. Any user may run the program, until the test ends. Each call links the program anew.
func (v Version) Cmd(t testing.TB, name string) func(args ...string) proctest.Cmd {
	t.Helper()
	path := v.binary(name) // on the PATH of the lab's guests
	if !labtest.In() {
		proctest.NeedTool(t, "git", "git")
		// Other users cannot enter t.TempDir.
		dir, err := os.MkdirTemp("", "ringlane-release-")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		path = filepath.Join(dir, path)
		if err := errors.Join(v.Build(t.Context(), filepath.Join(programs, name), path), os.Chmod(dir, 0o755)); err != nil {
			t.Fatal(err)
		}
	}
	return func(args ...string) proctest.Cmd { return proctest.Command(path, args...) }
}

func (v Version) binary(name string) string { return name + "." + string(v) }

// Prebuild builds both versions of every program of the package in packageDir into outDir.
func Prebuild(ctx context.Context, packageDir, outDir string) error {
	sources, _ := filepath.Glob(filepath.Join(packageDir, programs, "*"))
	for _, source := range sources {
		for _, v := range []Version{First, Today} {
			if err := v.Build(ctx, source, filepath.Join(outDir, v.binary(filepath.Base(source)))); err != nil {
				return err
			}
		}
	}
	return nil
}

// Build compiles the Go files in sourceDir into the program at the absolute path out.
// The current directory must be in the checkout.
func (v Version) Build(ctx context.Context, sourceDir, out string) error {
	tree, err := v.Tree(ctx)
	if err != nil {
		return err
	}
	if sourceDir, err = filepath.Abs(sourceDir); err != nil {
		return err
	}
	sources, _ := filepath.Glob(filepath.Join(sourceDir, "*.go"))
	if len(sources) == 0 {
		return fmt.Errorf("release: %s holds no Go files", sourceDir)
	}
	scratch, err := os.MkdirTemp("", "ringlane-overlay-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)

	// An overlay places the program inside the tree, where it may import the device model.
	const place = "internal/overlaid"
	replace, err := modelOverlay(ctx, tree, place)
	if err != nil {
		return err
	}
	for _, source := range sources {
		replace[filepath.Join(tree, place, filepath.Base(source))] = source
	}
	overlay := filepath.Join(scratch, "overlay.json")
	encoded, err := json.Marshal(struct{ Replace map[string]string }{replace})
	if err := errors.Join(err, os.WriteFile(overlay, encoded, 0o666)); err != nil {
		return err
	}
	_, err = run(ctx, tree, "go", "build", "-buildvcs=false", "-ldflags=-w", "-overlay", overlay, "-o", out, "./"+place)
	return err
}

// modelOverlay returns the files that make the program at place join the device model. The first
// release gets today's model, since a model's client and its process must be of one version.
func modelOverlay(ctx context.Context, tree, place string) (map[string]string, error) {
	checkout, err := Today.Tree(ctx)
	if err != nil {
		return nil, err
	}
	parts := filepath.Join(checkout, "internal/testing/release/testdata/overlay")
	replace := map[string]string{filepath.Join(tree, place, "join_model.go"): filepath.Join(parts, "join_model.go")}
	if tree == checkout {
		return replace, nil
	}
	replace[filepath.Join(tree, "internal/kernel/additions.go")] = filepath.Join(parts, "kernel_additions.go")
	for _, pattern := range []string{"internal/abi/*.go", "internal/testing/model/*.go", "internal/testing/model/*/*.go"} {
		files, _ := filepath.Glob(filepath.Join(checkout, pattern))
		for _, file := range files {
			replace[tree+strings.TrimPrefix(file, checkout)] = file
		}
	}
	return replace, nil
}

// Tree returns the directory that holds the version's source. The first release is unpacked once
// into the user's cache, and must not be changed. The current directory must be in the checkout.
func (v Version) Tree(ctx context.Context) (string, error) {
	checkout, err := run(ctx, "", "go", "list", "-m", "-f", "{{.Dir}}", module)
	if err != nil || v == Today {
		return checkout, err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	tree := filepath.Join(cache, "ringlane-release", Commit)
	if _, err := os.Stat(tree); err == nil {
		return tree, nil
	}
	if err := os.MkdirAll(filepath.Dir(tree), 0o777); err != nil {
		return "", err
	}
	stage, err := os.MkdirTemp(filepath.Dir(tree), "stage-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(stage)
	if _, err := run(ctx, checkout, "git", "archive", "--prefix=tree/", "--output", filepath.Join(stage, "tree.tar"), Commit); err != nil {
		return "", fmt.Errorf("%w (this needs a clone with its whole history: git fetch --unshallow)", err)
	}
	if _, err := run(ctx, stage, "tar", "-xf", "tree.tar"); err != nil {
		return "", err
	}
	// Another test may have unpacked it meanwhile.
	if err := os.Rename(filepath.Join(stage, "tree"), tree); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return tree, nil
}

// run returns the output of a command that must succeed.
func run(ctx context.Context, dir string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("release: %s: %w\n%s", strings.Join(args, " "), err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
