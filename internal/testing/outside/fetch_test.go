//go:build linux && !race

package outside

import (
	"debug/elf"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// publish copies the history to a new repository, with the working tree as one more commit. It
// returns the environment in which the go command fetches our modules from there, into an empty
// module cache. Other modules come from this machine's cache if it has them.
func publish(t *testing.T) []string {
	proctest.NeedTool(t, "git", "git")
	repository := t.TempDir()
	config := write(t, filepath.Join(t.TempDir(), "gitconfig"),
		"[user]\nname = Test\nemail = test@example.test\n[safe]\ndirectory = *\n[url \"file://"+repository+"\"]\ninsteadOf = https://"+module+"\n")
	env := []string{"GIT_CONFIG_GLOBAL=" + config, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file"}
	run(t, repository, env, "git", "init", "--quiet", "--bare", "--initial-branch=main")
	for _, command := range []string{"fetch --quiet --no-tags --update-head-ok . HEAD:main", "add --all", "commit --quiet --allow-empty --message=Release"} {
		run(t, root, env, append([]string{"git", "--git-dir=" + repository, "--work-tree=."}, strings.Fields(command)...)...)
	}
	cache, proxy, _ := strings.Cut(run(t, root, nil, "go", "env", "GOMODCACHE", "GOPROXY"), "\n")
	return append(env, "GOPRIVATE="+path.Dir(module), "GONOPROXY="+path.Dir(module), "GOSUMDB=off", "GOWORK=off", "CGO_ENABLED=0",
		"GOFLAGS=-modcacherw", "GOPROXY=file://"+cache+"/cache/download,"+proxy, "GOMODCACHE="+t.TempDir())
}

// fetchAndBuild makes a module that holds one program and requires only pkg, as a new user would.
// It returns the module's directory and the built program.
func fetchAndBuild(t *testing.T, env []string, pkg, source string) (dir, program string) {
	dir = t.TempDir()
	write(t, filepath.Join(dir, "main.go"), source)
	run(t, dir, env, "go", "mod", "init", "example.test/user")
	run(t, dir, env, "go", "get", pkg+"@latest")
	run(t, dir, env, "go", "mod", "tidy")

	// Compiling from the new module cache would compile every dependency again. So build the code
	// that was fetched for our modules against the usual cache, which has the rest.
	modfile := write(t, filepath.Join(dir, "build.mod"), read(filepath.Join(dir, "go.mod")))
	write(t, filepath.Join(dir, "build.sum"), read(filepath.Join(dir, "go.sum")))
	for replace := range strings.Lines(run(t, dir, env, "go", "list", "-m", "-f", "{{.Path}}={{.Dir}}", module+"...")) {
		run(t, dir, env, "go", "mod", "edit", "-replace", strings.TrimSpace(replace), modfile)
	}
	program = filepath.Join(t.TempDir(), "program")
	run(t, dir, []string{"CGO_ENABLED=0", "GOWORK=off"}, "go", "build", "-modfile", modfile, "-o", program, ".")
	return dir, program
}

// readmeExample returns the first Go program in the README of a source tree.
func readmeExample(t *testing.T, tree string) string {
	example := regexp.MustCompile("(?s)```go\n(package main\n.*?)```").FindStringSubmatch(read(filepath.Join(tree, "README.md")))
	if example == nil {
		t.Fatal("the README has no Go program")
	}
	return example[1]
}

// TestFetch fetches each module that users import, alone, and builds and runs a program with it.
func TestFetch(t *testing.T) {
	env := publish(t)
	t.Run("root", func(t *testing.T) {
		dir, program := fetchAndBuild(t, env, module+"/transport", readmeExample(t, root))
		wantStatic(t, program)
		if output := run(t, dir, patient, program); !strings.Contains(output, "shm") {
			t.Errorf("the README's example printed %q, which does not name the shm link", output)
		}
	})
	for modfile := range strings.FieldsSeq(run(t, root, nil, "git", "ls-files", "--cached", "--others", "--exclude-standard", "*/go.mod", ":!examples", ":!*testdata*")) {
		nested := path.Dir(modfile)
		t.Run(path.Base(nested), func(t *testing.T) {
			defer func() {
				if t.Failed() {
					t.Logf("if %s needs a newer root module than it requires, run scripts/pin and commit the result", nested)
				}
			}()
			source := read(filepath.Join("testdata/users", path.Base(nested), "main.go"))
			_, want, _ := strings.Cut(source, "// Output: ")
			dir, program := fetchAndBuild(t, env, module+"/"+nested, source)
			if got := run(t, dir, nil, program); got == "" || got != strings.TrimSpace(want) {
				t.Errorf("the program printed %q, want %q", got, want)
			}
		})
	}
}

func TestInstall(t *testing.T) {
	labtest.NeedLong(t)
	bin := t.TempDir()
	run(t, bin, slices.Concat(publish(t), []string{"GOBIN=" + bin}), "go", "install", module+"/bench@latest", module+"/cmd/doctor@latest")
	for program, args := range map[string][]string{
		"bench":  {"-q", "-links=shm", "-tests=latency", "-time=10ms", "-rounds=1"},
		"doctor": nil,
	} {
		path := filepath.Join(bin, program)
		wantStatic(t, path)
		p := proctest.Start(t, proctest.Command(path, args...))
		// The doctor's exit status depends on this host.
		if err := p.Wait(); !strings.Contains(p.Stdout(), "shm") || err != nil && program != "doctor" {
			t.Errorf("%s does not report on shm: %v", program, err)
		}
	}
}

func wantStatic(t *testing.T, path string) {
	t.Helper()
	program := must(elf.Open(path))
	defer program.Close()
	if libraries := must(program.ImportedLibraries()); len(libraries) > 0 {
		t.Errorf("%s needs %v", filepath.Base(path), libraries)
	}
}
