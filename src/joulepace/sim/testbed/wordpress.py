"""Runs Debian's WordPress, PHP and MariaDB in a scratch folder, on loopback alone."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed.processes import ChildProcesses, find_program, free_port

PACKAGES = "wordpress wordpress-theme-twentytwentyone php-cli php-mysql mariadb-server"
WORDPRESS_DIR = Path("/usr/share/wordpress")
# The default theme costs more than twice as much for each page.
THEME = "twentytwentyone"
# Each PHP server takes one request at a time.
PHP_SERVERS = 2

_CONFIG = """<?php
define('DB_NAME', 'site');
define('DB_USER', 'root');
define('DB_PASSWORD', '');
define('DB_HOST', 'localhost:' . dirname(__DIR__) . '/db.sock');
define('WP_HOME', 'http://testbed');
define('WP_SITEURL', 'http://testbed');
define('WP_DEFAULT_THEME', '%s');
define('WP_HTTP_BLOCK_EXTERNAL', true);
define('DISABLE_WP_CRON', true);
define('AUTOMATIC_UPDATER_DISABLED', true);
$table_prefix = 'wp_';
defined('ABSPATH') || define('ABSPATH', __DIR__ . '/');
require_once ABSPATH . 'wp-settings.php';
"""
# WP_HTTP_BLOCK_EXTERNAL would still let the site call itself.
_OFFLINE_PLUGIN = """<?php
add_filter('pre_http_request', fn() => new WP_Error('offline', 'The testbed makes no requests.'));
add_filter('pre_wp_mail', '__return_false');
"""
_INSTALL = """
(new mysqli('localhost', 'root', '', '', 0, 'db.sock'))->query('CREATE DATABASE site');
define('WP_INSTALLING', true);
require 'site/wp-load.php';
require 'site/wp-admin/includes/upgrade.php';
wp_install('Testbed', 'admin', 'admin@testbed.invalid', false);
for ($n = 1; $n <= 10; $n++) {
    $text = str_repeat('<p>Words to fill a page.</p>', 20);
    wp_insert_post(['post_title' => "$n", 'post_content' => $text, 'post_status' => 'publish']);
}
"""


def start_wordpress(folder: Path, children: ChildProcesses) -> tuple[list[int], list[int]]:
    """Install and start a site. Return its PHP servers' ports, and the ids of all its processes."""
    php, server, installer = (
        find_program(name, PACKAGES) for name in ("php", "mariadbd", "mariadb-install-db")
    )
    site = folder / "site"
    if not (WORDPRESS_DIR / "wp-content/themes" / THEME).is_dir():
        raise JoulepaceError(f"WordPress is not installed; run `apt-get install {PACKAGES}`")
    shutil.copytree(
        WORDPRESS_DIR, site, ignore=shutil.ignore_patterns(".htaccess", "wp-config.php")
    )
    (site / "wp-config.php").write_text(_CONFIG % THEME)
    (site / "wp-content/mu-plugins").mkdir(exist_ok=True)
    (site / "wp-content/mu-plugins/offline.php").write_text(_OFFLINE_PLUGIN)

    database_options = ["--no-defaults", f"--datadir={folder / 'db'}", "--user=root"]
    _run([installer, *database_options, "--skip-test-db"], folder)
    # The database is reached only by a socket, in a folder that no other user may enter.
    socket_only = ["--skip-networking", f"--socket={folder / 'db.sock'}"]
    pids = [children.start("mariadb", [server, *database_options, *socket_only])]
    children.wait_until((folder / "db.sock").exists, "MariaDB")
    _run([php, "-r", _INSTALL], folder)

    ports = [free_port() for _ in range(PHP_SERVERS)]
    for port in ports:
        pids.append(
            children.start(f"php-{port}", [php, "-q", "-S", f"127.0.0.1:{port}", "-t", site])
        )
    return ports, pids


def _run(command: Sequence[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise JoulepaceError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-2000:]}")
