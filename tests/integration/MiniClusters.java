import java.io.File;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/**
 * Runs HDFS and YARN, each with one node, until standard input ends. The arguments are Hadoop's settings, as NAME=VALUE.
 * Once both are up, it writes the settings for their clients to the folder conf.
 */
public class MiniClusters {
  public static void main(String[] settings) throws Exception {
    Configuration conf = new YarnConfiguration();
    for (String setting : settings) conf.set(setting.split("=", 2)[0], setting.split("=", 2)[1]);
    try {
      MiniDFSCluster hdfs = new MiniDFSCluster.Builder(conf, new File("hdfs").getAbsoluteFile()).build();
      MiniYARNCluster yarn = new MiniYARNCluster("yarn", 1, 1, 1);
      yarn.init(conf);
      yarn.start();
      if (!yarn.waitForNodeManagersToConnect(120_000)) throw new IllegalStateException("The node did not connect.");
      Configuration clients = new Configuration(false);
      for (String name : new String[] {"yarn.resourcemanager.address", "yarn.resourcemanager.scheduler.address",
          "yarn.resourcemanager.webapp.address"}) {
        clients.set(name, yarn.getConfig().get(name));
      }
      clients.set("fs.defaultFS", hdfs.getURI().toString());
      clients.set("dfs.replication", "1");
      for (String file : new String[] {"core-site.xml", "yarn-site.xml"}) {
        try (OutputStream out = Files.newOutputStream(Files.createDirectories(Path.of("draft")).resolve(file))) {
          clients.writeXml(out);
        }
      }
      Files.move(Path.of("draft"), Path.of("conf"));
      System.in.read();
    } catch (Throwable error) {
      error.printStackTrace();
    }
    // An orderly stop takes many seconds, and saves nothing that is needed.
    ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
    Runtime.getRuntime().halt(0);
  }
}
